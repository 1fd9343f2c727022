// GELU, and the gated activations SwiGLU and GeGLU.
//
// In every function, `x` is float32, float16 or bfloat16. An Output is either a plain tensor in the
// dtype of x, or a quantized one (see quant.hpp).
#pragma once

#include <cstdint>

#include "spotweld/api.hpp"
#include "spotweld/quant.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

enum class GeluForm : std::uint8_t {
  kExact = 0,  ///< x / 2 * (1 + erf(x / sqrt(2)))
  kTanh = 1,   ///< x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))
};

/// The activation in a matmul's Epilogue. The numeric values are the same in every release.
enum class Activation : std::uint8_t {
  kNone = 0,
  kGelu = 1,      ///< GeluForm::kExact
  kTanhGelu = 2,  ///< GeluForm::kTanh
  kSilu = 3,      ///< x * sigmoid(x)
};

/// Computes the GELU of each element. `out` has the shape of x, and a plain one may be x.
SPOTWELD_API void gelu(const TensorView& x, GeluForm form, const Output& out,
                       Stream stream = nullptr);

/// Computes out = gate * sigmoid(gate) * up, where gate is the first half of x along `dim` and up
/// is the second half.
///
/// The size of x along `dim` must be even, and `out` has the shape of one half. A negative `dim`
/// counts from the end.
SPOTWELD_API void swiglu(const TensorView& x, std::int64_t dim, const Output& out,
                         Stream stream = nullptr);

/// Computes out = GELU(gate) * up, with the halves and shapes of swiglu().
SPOTWELD_API void geglu(const TensorView& x, std::int64_t dim, GeluForm form, const Output& out,
                        Stream stream = nullptr);

}  // namespace spotweld
