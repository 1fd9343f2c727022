// The building blocks of Modular MAX's FP8 quantizers that quantize() does not offer. They serve
// spotweld.compat.max, and are not part of the C++ API.
#pragma once

#include "spotweld/quant.hpp"

namespace spotweld {

/// Like quantize() with an FP8 scheme, but rounds each amax as ScaleRule::rounds_amax describes.
void quantize_rounding_amax(const TensorView& x, const QuantizedOutput& out, Stream stream);

/// Sets `scale`, a single float32, to 0.
void zero_scale(const TensorView& scale, Stream stream);

/// Copies the single element of `scale` to every element of `scales`.
void spread_scale(const TensorView& scale, const TensorView& scales, Stream stream);

/// Sets `scale`, a single non-negative float32, to the larger of itself and the per-tensor scale of
/// `x`.
void max_reduce_scale(const TensorView& x, const Scheme& scheme, const TensorView& scale,
                      Stream stream);

/// Converts the codes as to_e4m3fnuz() does, and leaves doubling the scales to the caller.
void codes_to_e4m3fnuz(const TensorView& codes, const TensorView& out, Stream stream);

}  // namespace spotweld
