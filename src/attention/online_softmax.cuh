// FlashAttention's online softmax, on a warp's 16 rows of an accumulator, and the merge of partial
// results that follows from it.
//
// P = 2^(scale * (S - row_max)). The row sum is taken in FP32, before the caller rounds P.
//
// Any row_max gives the same result as long as P fits its dtype, and lazy_update() uses that. It
// keeps the old row_max until a tile's P comes out too large, so most tiles skip the search for
// their maximum and the rescaling of O, which are a third of their instructions. As row_max never
// exceeds the true maximum, nothing extra underflows. The warp decides together, so a row's bits
// then depend on the warp's other rows. With update() they do not.
#pragma once

#include "attention/attention_params.hpp"
#include "gpu/fragment.cuh"

namespace spotweld::fmha {

using gpu::Floats;

/// Returns tanh(factor * x) for each of the lane's two rows, to within 2^-22. The tanh instruction
/// is off by 2^-11, which a softcap of 50 would turn into an error of 2% in a weight.
template <int N>
__device__ __forceinline__ Floats<N> tanh_of_rows(const Floats<N>& x, const Floats<2>& factors) {
  const auto one = Floats<N>::all(1);
  const auto power = exp2(gpu::scale_rows(x, factors * Floats<2>::all(2 * kLog2E)));
  return fma(reciprocal(power + one), Floats<N>::all(-2), one);
}

/// The ScoreScale of each of a lane's two rows, whose queries were divided by `q_scale`.
struct RowScales {
  Floats<2> before_tanh, log2;

  RowScales() = default;
  __device__ __forceinline__ RowScales(const Params& p, ScoreScale scale, const Floats<2>& q_scale)
      : before_tanh(q_scale * q_scale.all(scale.before_tanh)),
        log2((p.softcap != 0 ? q_scale.all(1) : q_scale) * q_scale.all(scale.log2)) {}
};

/// A lane holds N scores of each tile, in two rows. The whole warp must make each call.
template <int N>
class OnlineSoftmax {
 public:
  OnlineSoftmax() = default;
  /// `scale` turns each row's scores into exponents of 2, and must be positive.
  __device__ explicit OnlineSoftmax(const Floats<2>& scale) : scale_(scale) {}

  /// Returns a tile's P, and rescales `acc_o`, which holds P @ V for all the tiles before.
  template <int M>
  __device__ __forceinline__ Floats<N> update(Floats<N> scores, Floats<M>& acc_o) {
    const Floats<2> old_max = row_max_, tile_max = row_max(scores);
    row_max_ = Floats<2>::from([&](int row) { return fmaxf(old_max[row], tile_max[row]); });
    // The rounding of a huge bias would be a large error in the exponent, so such a row subtracts
    // its max before the scale instead. Its infinite bias makes accept() fail.
    bias_ =
        (row_max_ * scale_).map([](float max) { return fabsf(max) < 0x1p10F ? -max : kInfinity; });
    const auto is_huge = [&](int row) {
      return bias_[row] == kInfinity && row_max_[row] != kNoMax;
    };
    const auto has_grown = [&](int row) {
      return row_max_[row] != old_max[row] && old_max[row] != kNoMax;
    };
    if (__any_sync(gpu::kFullMask, has_grown(0) || has_grown(1) || is_huge(0) || is_huge(1))) {
      const Floats<2> correction = exp2((old_max - row_max_) * scale_);
      row_sum_ = row_sum_ * correction;
      acc_o = scale_rows(acc_o, correction);
      if (__any_sync(gpu::kFullMask, is_huge(0) || is_huge(1))) [[unlikely]] {
        const auto subtracted =
            Floats<2>::from([&](int row) { return is_huge(row) ? row_max_[row] : 0; });
        scores = Floats<N>::from([&](int i) { return scores[i] - subtracted[gpu::row_of(i)]; });
      }
    }
    const auto p =
        exponentiate(scores, bias_.map([](float bias) { return bias == kInfinity ? 0 : bias; }));
    row_sum_ = row_sum_ + row_sums(p);
    return p;
  }

  /// Returns a later tile's P for the row max as it is. It counts only if accept() takes it.
  __device__ __forceinline__ Floats<N> lazy_update(const Floats<N>& scores) const {
    return exponentiate(scores, bias_);
  }

  /// Adds `p` to the row sums, or returns false if the tile needs update() instead. No P exceeds
  /// its lane's sum, so testing the sum saves a search for the maximum.
  __device__ __forceinline__ bool accept(const Floats<N>& p) {
    const Floats<2> tile_sum = row_sums(p);
    if (!__all_sync(gpu::kFullMask, tile_sum[0] + tile_sum[1] <= kMaxP)) [[unlikely]]
      return false;
    row_sum_ = row_sum_ + tile_sum;
    return true;
  }

  /// The state of the lane's row 0 or 1, over all the four lanes that share it.
  __device__ __forceinline__ RowStats stats(int row) const {
    const float sum = gpu::lane_sum(row_sum_[row], 4);
    return {sum == 0 ? kNoMax : row_max_[row] * scale_[row], sum};
  }

 private:
  /// Float16 would allow 2^15. But a key that dominates its row should become the row max, because
  /// its P is then exactly 1, and rounding it adds no error to the output.
  static constexpr float kMaxP = 256;

  __device__ __forceinline__ Floats<N> exponentiate(const Floats<N>& scores,
                                                    const Floats<2>& bias) const {
    return exp2(Floats<N>::from(
        [&](int i) { return fmaf(scores[i], scale_[gpu::row_of(i)], bias[gpu::row_of(i)]); }));
  }

  Floats<2> scale_;
  Floats<2> row_max_ = Floats<2>::all(kNoMax);  ///< Of the scores before scaling.
  Floats<2> bias_;                              ///< -scale * row_max
  Floats<2> row_sum_ = {};                      ///< Over this lane's columns only.
};

/// N columns of one row's result over some of its keys, before it is normalized.
template <int N>
struct PartialRow {
  RowStats stats;
  Floats<N> acc = {};

  /// Adds the result over other keys. If either side has no keys, the other keeps its bits.
  __device__ __forceinline__ void add(const PartialRow& other) {
    const float max = fmaxf(stats.max, other.stats.max);
    const float mine = gpu::exp2_approx(stats.max - max),
                theirs = gpu::exp2_approx(other.stats.max - max);
    stats = {max, fmaf(other.stats.sum, theirs, stats.sum * mine)};
    acc = fma(other.acc, acc.all(theirs), acc * acc.all(mine));
  }

  /// Returns the output of a row that has seen all its keys. See Params::finish_row().
  __device__ __forceinline__ Floats<N> finish(const Params& p, const RowIndex& row,
                                              bool writes_lse) const {
    const float factor = p.finish_row(row, stats, writes_lse);
    return factor == 0 ? Floats<N>{} : acc * acc.all(factor);
  }
};

}  // namespace spotweld::fmha
