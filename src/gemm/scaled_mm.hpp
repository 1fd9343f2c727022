// The entry points of the quantized matmuls, for callers inside the library and its headers.
#pragma once

#include <optional>
#include <string_view>

#include "gemm/scaled_params.hpp"
#include "spotweld/api.hpp"
#include "spotweld/gemm.hpp"

namespace spotweld {

/// Validates a `scaled_mm_with` and describes it, or gives nothing if `out` is empty.
SPOTWELD_API std::optional<ScaledParams> describe_scaled_mm_with(const QuantizedView& a,
                                                                 const QuantizedView& b,
                                                                 const Epilogue& epilogue,
                                                                 const TensorView& out);

/// `grouped_scaled_mm` into memory that holds nothing yet, so rows in no group become zeros.
void grouped_scaled_mm_into_new(const QuantizedView& a, const QuantizedView& b,
                                const TensorView& offsets, const TensorView& expert_ids,
                                const TensorView& out, Stream stream);

/// `scaled_mm` and `grouped_scaled_mm` on the kernels that sum one output at a time.
void naive_scaled_mm(const QuantizedView& a, const QuantizedView& b, const TensorView& out,
                     Stream stream);
void naive_grouped_scaled_mm(const QuantizedView& a, const QuantizedView& b,
                             const TensorView& offsets, const TensorView& expert_ids,
                             const TensorView& out, Stream stream);

}  // namespace spotweld
