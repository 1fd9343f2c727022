// The steps of Modular MAX's FP8 quantizers that quantize() does not offer. They serve
// spotweld.compat.max, and are not part of the C++ API.
#pragma once

#include "spotweld/quant.hpp"

namespace spotweld {

/// quantize() to an FP8 scheme, with ScaleRule::rounds_maximum.
void quantize_rounding_maxima(const TensorView& x, const QuantizedOutput& out, Stream stream);

/// Sets `scale`, which is one float32, to 0.
void zero_scale(const TensorView& scale, Stream stream);

/// Sets every element of `scales` to the only one of `scale`.
void spread_scale(const TensorView& scale, const TensorView& scales, Stream stream);

/// Raises the one element of `scale`, which is not negative, to the scale of all of `x`.
void raise_scale(const TensorView& x, const Scheme& scheme, const TensorView& scale, Stream stream);

/// to_e4m3fnuz() for the codes alone.
void codes_to_e4m3fnuz(const TensorView& codes, const TensorView& out, Stream stream);

}  // namespace spotweld
