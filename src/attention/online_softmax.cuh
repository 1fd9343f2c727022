// The running softmax of the two rows that a lane has of a wide accumulator.
//
// A weight is 2^(score - reference). Any reference gives the same result, as long as the weights
// fit their dtype, so it does not follow every new maximum. It starts at that of the first tile and
// is raised only when a tile's weights come out too large. That spares most tiles the search for
// their maximum and the rescaling of the sums, a third of their instructions.
//
// The price is that the largest weight is rounded like the others, and is not exactly 1.
#pragma once

#include "gpu/fragment.cuh"

namespace spotweld::attention {

using gpu::Floats;

/// The whole warp makes each call. A lane has N scores of a tile.
template <class T, int N>
class LazySoftmax {
 public:
  using Weights = gpu::OperandFragment<N / 8>;

  /// `scale` is positive, and takes a score to a power of two.
  __device__ explicit LazySoftmax(float scale) : scale_(scale) {}

  __device__ __forceinline__ Weights start(const Floats<N>& scores) {
    references_ = peaks(scores);
    return weigh(scores, masses_);
  }

  /// `sums` are of the tiles so far.
  template <int M>
  __device__ __forceinline__ Weights add(const Floats<N>& scores, Floats<M>& sums) {
    Floats<2> added;
    Weights weights = weigh(scores, added);
    if (__any_sync(gpu::kFullMask, fmaxf(added[0], added[1]) > kMaxWeight)) [[unlikely]] {
      const Floats<2> raised = peaks(scores), kept = two_to_the(references_ - raised);
      references_ = raised;
      masses_ = masses_ * kept;
      sums = scale_rows(sums, kept);
      weights = weigh(scores, added);
    }
    masses_ = masses_ + added;
    return weights;
  }

  template <int M>
  __device__ __forceinline__ Floats<M> finish(const Floats<M>& sums) const {
    return scale_rows(sums, masses_.map([](float mass) {
      return gpu::reciprocal_approx(
          gpu::lane_reduce(mass, 4, [](float a, float b) { return a + b; }));
    }));
  }

 private:
  static constexpr float kMaxWeight = 0x1p15F;  ///< Within float16.

  __device__ __forceinline__ Weights weigh(const Floats<N>& scores, Floats<2>& masses) const {
    const auto exact = two_to_the(Floats<N>::from(
        [&](int i) { return fmaf(scores[i], scale_, -references_[gpu::row_of(i)]); }));
    masses = row_sums(exact);
    return gpu::to_operand_fragment<T>(exact);
  }

  __device__ __forceinline__ Floats<2> peaks(const Floats<N>& scores) const {
    const Floats<2> own = row_max(scores);
    return Floats<2>::from([&](int row) { return fmaxf(references_[row], own[row] * scale_); });
  }

  float scale_;
  Floats<2> references_ = Floats<2>::all(-0x1p126F);  // Finite, so that -inf gives no NaN.
  Floats<2> masses_;                                  ///< Of the lane's own columns.
};

}  // namespace spotweld::attention
