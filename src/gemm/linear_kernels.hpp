// The CUDA kernels of `linear`, among which linear_cuda() chooses. All but the Hopper kernel also
// take a LinearBatch, which is how `head_linear` runs with its heads as a grid axis.
#pragma once

#include "gemm/gemm_params.hpp"
#include "gemm/schedule/tiling.hpp"

namespace spotweld::gemm {

/// blockIdx.z is the index in the batch. These overloads let a kernel treat a single matmul as a
/// batch of one.
template <class Layout>
SPOTWELD_INLINE const LinearParamsFor<Layout>& batch_entry(const LinearParamsFor<Layout>& single,
                                                           int /*index*/) {
  return single;
}
SPOTWELD_INLINE LinearParams batch_entry(const LinearBatch& batch, int index) {
  return batch[index];
}

template <class Layout>
unsigned batch_size(const LinearParamsFor<Layout>& /*single*/) {
  return 1;
}
inline unsigned batch_size(const LinearBatch& batch) { return batch.count; }

/// For float32 operands. The other kernels take float16 and bfloat16.
template <class Batch>
void linear_simt(const Batch& batch, const gpu::Queue& queue);

/// For up to kMaxSkinnyRows rows, on any GPU.
void linear_skinny(const SkinnyParams& p, const gpu::Queue& queue);
void linear_skinny(const LinearBatch& batch, const gpu::Queue& queue);

/// For more rows, on any GPU and with operands of any layout.
template <class Batch>
void linear_sm80(const Batch& batch, const gpu::Queue& queue);

/// True if TMA can read both operands, as linear_sm90() needs.
bool suits_sm90(const LinearParams& p);
void linear_sm90(const LinearParams& p, const Tiling& tiling, const gpu::Queue& queue);

/// Stores activation(gate) * up, where gate and up are the halves of the product. `p` has no
/// epilogue, and its output is half as wide as its shape says. The tiling must be a gated one.
void gated_linear_sm90(const LinearParams& p, Activation activation, const Tiling& tiling,
                       const gpu::Queue& queue);

}  // namespace spotweld::gemm
