// The CUDA kernel of `gated_scaled_mm`. Here the parameters have no epilogue, and their output is
// half as wide as their shape says.
#pragma once

#include <optional>

#include "gemm/scaled_params.hpp"
#include "gemm/schedule/tiling.hpp"

namespace spotweld::gemm {

/// Returns nothing if Hopper's kernel cannot apply the gate, or if two kernels would be faster.
std::optional<Tiling> plan_gated_scaled(const ScaledParams& p, const gpu::Queue& queue);

/// Stores activation(gate) * up, where gate and up are the product's halves, rounded to `dtype`.
void gated_scaled_sm90(const ScaledParams& p, Activation activation, DType dtype,
                       const Tiling& tiling, const gpu::Queue& queue);

}  // namespace spotweld::gemm
