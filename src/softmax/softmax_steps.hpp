// Softmax's arithmetic, for every kernel: find the peak, sum the exponentials, and scale them.
//
// The sum is in fixed point, so neither reduction depends on its order. A kernel may therefore
// share out a row in whatever way suits the batch, the strides and the alignment, and all ways give
// the same bits.
#pragma once

#include <cstdint>

#include "core/common.hpp"
#include "core/formats.hpp"
#include "core/mass.hpp"

namespace spotweld {

/// What to subtract from a row with this largest value. A row of -inf then has zeros to sum.
SPOTWELD_INLINE float peak_of(float largest) { return largest == -kInfinity ? 0 : largest; }

/// Subtracting before scaling keeps this accurate however large the peak is.
template <class Values>
SPOTWELD_INLINE Values exponentials(const Values& x, const Values& peak) {
  return two_to_the((x - peak) * x.all(kLog2E));
}

/// What to multiply the exponentials by.
SPOTWELD_INLINE float normalizer_of(std::uint64_t total_mass, float peak, const MassScale& scale) {
  if (!is_finite(peak)) return from_bits(kNanBits);
  if (total_mass == 0) return 0;
#ifdef __CUDA_ARCH__
  return __fdividef(scale.units_in_one(), static_cast<float>(total_mass));
#else
  return scale.units_in_one() / static_cast<float>(total_mass);
#endif
}

}  // namespace spotweld
