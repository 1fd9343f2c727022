// NVFP4's global scale, derived from the values. The rule is written once for every device.
#pragma once

#include "core/formats.hpp"
#include "spotweld/quant.hpp"

namespace spotweld {

/// A larger maximum never gives a larger scale, so a tensor's is the least of those of its parts.
struct GlobalScale {
  /// Above this, the inverse of the smallest block scale would overflow.
  static constexpr float kCeiling = 0x1p118F;

  /// A NaN or an infinity counts as 0, so that it spoils only its own block.
  SPOTWELD_INLINE static float magnitude_of(float value) {
    return is_finite(value) ? magnitude(value) : 0.0F;
  }

  /// It takes `amax` to the largest code, 6, under the largest block scale, 448.
  SPOTWELD_INLINE static float of(float amax) { return at_most(2688 / amax, kCeiling); }
};

/// derive_global_scale() into `out.global_scale`, and then quantize(). Bad arguments are found
/// before either writes.
void quantize_deriving_global_scale(const TensorView& x, const QuantizedView& out, Stream stream);

}  // namespace spotweld
