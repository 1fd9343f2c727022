#pragma once

#include <cstdint>
#include <optional>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// exp(x - max) / sum along `dim`, which counts from the end if it is negative.
///
/// `x` is float32, float16 or bfloat16. `out` has its shape and dtype, and may be x. `mask`
/// broadcasts to x. A bool mask keeps the elements where it is true and ignores the others, even
/// NaN. A mask of float32 or the dtype of x is added to x.
///
/// A row with nothing left but -inf gives zeros. One with NaN or +inf gives NaN.
SPOTWELD_API void softmax(const TensorView& x, std::int64_t dim,
                          const std::optional<TensorView>& mask, const TensorView& out,
                          Stream stream = nullptr);

}  // namespace spotweld
