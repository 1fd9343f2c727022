// Derives NVFP4's global scale, one FP32 factor that brings a whole tensor into the narrow range of
// the E4M3 block scales:
//
//   G = min(2688 / amax, 2^118)
//
// Here amax is the tensor's largest finite magnitude. A tensor that is empty or all zeros gets
// 2^118.
#pragma once

#include "core/formats.hpp"
#include "spotweld/quant.hpp"

namespace spotweld {

/// G never rises as amax does, so the G of a tensor is the minimum over any split of it.
struct GlobalScale {
  /// With a larger G, the multiplier of the smallest block scale would overflow.
  static constexpr float kCeiling = 0x1p118F;

  /// Counts a NaN or an infinity as 0, so that it spoils only its own block.
  SPOTWELD_INLINE static float finite_magnitude(float value) {
    return is_finite(value) ? magnitude(value) : 0.0F;
  }

  /// Maps `amax` to the largest code, 6, times the largest block scale, 448.
  SPOTWELD_INLINE static float of(float amax) { return at_most(2688 / amax, kCeiling); }
};

/// Runs derive_global_scale() into `out.global_scale`, and then quantize(). All arguments are
/// validated before anything is written.
void quantize_deriving_global_scale(const TensorView& x, const QuantizedView& out, Stream stream);

}  // namespace spotweld
