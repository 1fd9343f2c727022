#pragma once

#include "core/common.hpp"
#include "core/formats.hpp"

namespace spotweld {

/// What a norm multiplies by: 1 / sqrt(mean_square + eps). It is NaN if the squares overflowed,
/// which would otherwise pass for a row of zeros.
SPOTWELD_INLINE float inverse_root(float mean_square, float eps) {
  if (!is_finite(mean_square)) return from_bits(kNanBits);
#ifdef __CUDA_ARCH__
  return rsqrtf(mean_square + eps);
#else
  return 1 / __builtin_sqrtf(mean_square + eps);
#endif
}

}  // namespace spotweld
