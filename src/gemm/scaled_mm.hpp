// The front doors of the quantized matmuls, for callers inside the library and its headers.
#pragma once

#include <optional>
#include <string_view>

#include "gemm/scaled_params.hpp"
#include "spotweld/api.hpp"
#include "spotweld/gemm.hpp"

namespace spotweld {

/// Validates a `scaled_mm` of two matrices and describes it, or gives nothing if `out` is empty.
SPOTWELD_API std::optional<ScaledParams> describe_scaled_mm(const QuantizedView& a,
                                                            const QuantizedView& b,
                                                            const Epilogue& epilogue,
                                                            const TensorView& out);

}  // namespace spotweld
