// Softmax's arithmetic, for every kernel: find the peak, sum the exponentials, and scale them.
//
// The sum is in fixed point, so neither reduction depends on its order. A kernel may therefore
// share out a row in whatever way suits the batch, the strides and the alignment, and all ways give
// the same bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/common.hpp"
#include "core/formats.hpp"

namespace spotweld {

/// What to subtract from a row with this largest value. A row of -inf then has zeros to sum.
SPOTWELD_INLINE float peak_of(float largest) { return largest == -kInfinity ? 0 : largest; }

/// Subtracting before scaling keeps this accurate however large the peak is.
template <class Values>
SPOTWELD_INLINE Values exponentials(const Values& x, const Values& peak) {
  return two_to_the((x - peak) * x.all(kLog2E));
}

/// The fixed point for a row's exponentials: the finest at which their sum fits in 64 bits. Up to
/// a length of 2^19, rounding them costs the sum less than FP32's roundoff.
class MassScale {
 public:
  explicit MassScale(std::int64_t length = 1) {
    const int fraction_bits = std::min(std::countl_zero<std::uint64_t>(length), 50);
    units_in_one_ = static_cast<float>(std::uint64_t{1} << fraction_bits);
  }

  /// The mass of an exponential is this many times it, rounded to the nearest integer.
  SPOTWELD_INLINE float units_in_one() const { return units_in_one_; }

#ifdef __CUDACC__
  /// `exponential` is from 0 to 1, or NaN, which gives an arbitrary mass.
  __device__ __forceinline__ std::uint64_t mass(float exponential) const {
    return __float2ull_rn(exponential * units_in_one_);
  }
#endif

  /// What to multiply the exponentials by.
  SPOTWELD_INLINE float normalizer(std::uint64_t total_mass, float peak) const {
    if (!is_finite(peak)) return from_bits(kNanBits);
    if (total_mass == 0) return 0;
#ifdef __CUDA_ARCH__
    return __fdividef(units_in_one_, static_cast<float>(total_mass));
#else
    return units_in_one_ / static_cast<float>(total_mass);
#endif
  }

 private:
  float units_in_one_;
};

}  // namespace spotweld
