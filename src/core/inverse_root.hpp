// The normalizing factor that every RMSNorm and LayerNorm kernel uses.
#pragma once

#include "core/common.hpp"
#include "core/formats.hpp"

namespace spotweld {

/// Returns 1 / sqrt(mean_square + eps). If the sum of squares overflowed, the result is NaN and not
/// 0, because 0 would silently turn the row into zeros.
SPOTWELD_INLINE float inverse_root(float mean_square, float eps) {
  if (!is_finite(mean_square)) return from_bits(kNanBits);
#ifdef __CUDA_ARCH__
  return rsqrtf(mean_square + eps);
#else
  return 1 / __builtin_sqrtf(mean_square + eps);
#endif
}

}  // namespace spotweld
