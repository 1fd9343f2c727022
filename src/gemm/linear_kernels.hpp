// The CUDA kernels of `linear`, among which linear_cuda() chooses.
#pragma once

#include "gemm/gemm_params.hpp"
#include "gemm/schedule/tiling.hpp"

namespace spotweld::gemm {

/// A launch has a layer of blocks along z for each matmul. These serve one matmul and a stack
/// alike.
template <class Layout>
SPOTWELD_INLINE const LinearOn<Layout>& matmul_at(const LinearOn<Layout>& only, int /*index*/) {
  return only;
}
SPOTWELD_INLINE LinearParams matmul_at(const LinearStack& stack, int index) { return stack[index]; }

template <class Layout>
unsigned count_of(const LinearOn<Layout>& /*only*/) {
  return 1;
}
inline unsigned count_of(const LinearStack& stack) { return stack.count; }

/// Float32 operands.
template <class Matmuls>
void linear_simt(const Matmuls& matmuls, const gpu::Queue& queue);

/// The rest take float16 and bfloat16.
void linear_skinny(const SkinnyParams& p, const gpu::Queue& queue);
void linear_skinny(const LinearStack& stack, const gpu::Queue& queue);

template <class Matmuls>
void linear_sm80(const Matmuls& matmuls, const gpu::Queue& queue);

/// TMA can read both operands.
bool suits_hopper(const LinearParams& p);
void linear_sm90(const LinearParams& p, const Tiling& tiling, const gpu::Queue& queue);

}  // namespace spotweld::gemm
