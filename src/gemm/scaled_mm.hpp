// The entry points of the quantized matmuls, for callers inside the library and its headers.
#pragma once

#include <optional>
#include <string_view>

#include "gemm/scaled_params.hpp"
#include "spotweld/api.hpp"
#include "spotweld/gemm.hpp"

namespace spotweld {

/// Validates a call of `scaled_mm_with`, and returns its parameters, or nothing if `out` is empty.
SPOTWELD_API std::optional<ScaledParams> describe_scaled_mm_with(const QuantizedView& a,
                                                                 const QuantizedView& b,
                                                                 const Epilogue& epilogue,
                                                                 const TensorView& out);

/// Runs `grouped_scaled_mm` into uninitialized memory, so it also zeroes the rows in no group.
void grouped_scaled_mm_into_new(const QuantizedView& a, const QuantizedView& b,
                                const TensorView& offsets, const TensorView& expert_ids,
                                const TensorView& out, Stream stream);

/// These run `scaled_mm` and `grouped_scaled_mm` on the naive kernels, one output at a time.
void naive_scaled_mm(const QuantizedView& a, const QuantizedView& b, const TensorView& out,
                     Stream stream);
void naive_grouped_scaled_mm(const QuantizedView& a, const QuantizedView& b,
                             const TensorView& offsets, const TensorView& expert_ids,
                             const TensorView& out, Stream stream);

}  // namespace spotweld
