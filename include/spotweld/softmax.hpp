// Softmax along any dimension, with an optional mask.
#pragma once

#include <cstdint>
#include <optional>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Computes out = exp(x - max) / sum(exp(x - max)) along `dim`. A negative `dim` counts from the
/// end.
///
/// `x` is float32, float16 or bfloat16. `out` has its shape and dtype, and may be x. `mask`
/// broadcasts to x. A bool mask keeps the elements where it is true and ignores the others, even if
/// they are NaN. A mask of float32, or of the dtype of x, is added to x.
///
/// A row in which every element is masked or -inf gives zeros. A row with NaN or +inf gives NaN. An
/// exponential below 2^-126 may count as zero.
SPOTWELD_API void softmax(const TensorView& x, std::int64_t dim,
                          const std::optional<TensorView>& mask, const TensorView& out,
                          Stream stream = nullptr);

}  // namespace spotweld
