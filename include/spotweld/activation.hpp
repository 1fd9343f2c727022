// Activations. `x` is float32, float16 or bfloat16, and a plain `out` has its dtype.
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

/// What a matmul applies to its result. The numeric values are stable.
enum class Activation : std::uint8_t {
  kNone = 0,
  kGelu = 1,      ///< GeluForm::kExact
  kTanhGelu = 2,  ///< GeluForm::kTanh
  kSilu = 3,      ///< x * sigmoid(x)
};

/// GELU of each element. `out` has the shape of x, and may be x.
SPOTWELD_API void gelu(const TensorView& x, GeluForm form, const Output& out,
                       Stream stream = nullptr);

/// gate * sigmoid(gate) * up, where gate is the first half of x along `dim` and up the second.
/// `out` has the shape of a half. A negative `dim` counts from the end.
SPOTWELD_API void swiglu(const TensorView& x, std::int64_t dim, const Output& out,
                         Stream stream = nullptr);

/// GELU(gate) * up, with arguments as for swiglu.
SPOTWELD_API void geglu(const TensorView& x, std::int64_t dim, GeluForm form, const Output& out,
                        Stream stream = nullptr);

}  // namespace spotweld
