// The CUDA kernels of `linear`, among which linear_cuda() chooses.
#pragma once

#include "gemm/gemm_params.hpp"
#include "gemm/tiling.hpp"

namespace spotweld::gemm {

/// Float32 operands.
template <class Params>
void linear_scalar(const Params& p, const gpu::Queue& queue);

/// The rest take float16 and bfloat16.
void linear_skinny(const SkinnyParams& p, const gpu::Queue& queue);

void linear_portable(const LinearParams& p, const gpu::Queue& queue);

/// The copy engine can read both operands.
bool suits_hopper(const LinearParams& p);
void linear_hopper(const LinearParams& p, const Tiling& tiling, const gpu::Queue& queue);

}  // namespace spotweld::gemm
