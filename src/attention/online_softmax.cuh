// FlashAttention's online softmax with lazy rescaling, on a warp's 16 rows of an accumulator.
//
// P = 2^(scale * S - row_max). Any value of row_max gives the same result as long as P fits its
// dtype, so row_max need not be the true maximum. It starts as the maximum of the first tile, and
// is updated only when a later tile's P comes out too large. Most tiles therefore skip the search
// for their maximum and the rescaling of O, which are a third of their instructions.
//
// The price is that the largest P of a row is anywhere from 1 to kMaxP, so it is rounded like the
// others. As row_max never exceeds the true maximum, nothing extra underflows. The row sum is taken
// in FP32, before P is rounded to T.
#pragma once

#include "gpu/fragment.cuh"

namespace spotweld::attention {

using gpu::Floats;

/// A lane holds N scores of each tile, in two rows. The whole warp must make each call.
template <class T, int N>
class OnlineSoftmax {
 public:
  /// P, as the register operand of the P @ V matmul.
  using PFragment = gpu::OperandFragment<N / 8>;

  /// `scale` is the softmax scale times log2(e), and must be positive.
  __device__ explicit OnlineSoftmax(float scale) : scale_(scale) {}

  /// Returns P for the first tile.
  __device__ __forceinline__ PFragment start(const Floats<N>& scores) {
    row_max_ = updated_max(scores);
    return exponentiate(scores, row_sum_);
  }

  /// Returns P for a later tile. If that changes the row max, it rescales `acc_o`, which holds
  /// P @ V for all the tiles before.
  template <int M>
  __device__ __forceinline__ PFragment update(const Floats<N>& scores, Floats<M>& acc_o) {
    Floats<2> tile_sum;
    PFragment p = exponentiate(scores, tile_sum);
    // No P exceeds its lane's sum, so testing the sum saves a search for the maximum.
    if (__any_sync(gpu::kFullMask, fmaxf(tile_sum[0], tile_sum[1]) > kMaxP)) [[unlikely]] {
      const Floats<2> new_max = updated_max(scores), correction = exp2(row_max_ - new_max);
      row_max_ = new_max;
      row_sum_ = row_sum_ * correction;
      acc_o = scale_rows(acc_o, correction);
      p = exponentiate(scores, tile_sum);
    }
    row_sum_ = row_sum_ + tile_sum;
    return p;
  }

  /// Adds up each row sum over the four lanes that share the row, and multiplies O by its
  /// approximate reciprocal.
  template <int M>
  __device__ __forceinline__ Floats<M> normalize(const Floats<M>& acc_o) const {
    return scale_rows(acc_o, row_sum_.map([](float sum) {
      return gpu::reciprocal_approx(
          gpu::lane_reduce(sum, 4, [](float a, float b) { return a + b; }));
    }));
  }

 private:
  static constexpr float kMaxP = 0x1p15F;  ///< The largest power of two in float16.

  __device__ __forceinline__ PFragment exponentiate(const Floats<N>& scores,
                                                    Floats<2>& tile_sum) const {
    const auto p = exp2(
        Floats<N>::from([&](int i) { return fmaf(scores[i], scale_, -row_max_[gpu::row_of(i)]); }));
    tile_sum = row_sums(p);
    return gpu::to_operand_fragment<T>(p);
  }

  __device__ __forceinline__ Floats<2> updated_max(const Floats<N>& scores) const {
    const Floats<2> tile_max = row_max(scores);
    return Floats<2>::from([&](int row) { return fmaxf(row_max_[row], tile_max[row] * scale_); });
  }

  float scale_;
  /// It includes the scale. It starts finite, so that a tile of -inf scores gives P = 0 and not
  /// NaN.
  Floats<2> row_max_ = Floats<2>::all(-0x1p126F);
  Floats<2> row_sum_;  ///< Over this lane's columns only.
};

}  // namespace spotweld::attention
