// The Hopper matmul for 16-bit operands: out = epilogue(x @ weight^T).
#include "gemm/linear_kernels.hpp"
#include "gemm/sm90/half_mainloop.cuh"
#include "gemm/sm90/kernel.cuh"

namespace spotweld::gemm {

bool suits_sm90(const LinearParams& p) {
  return gpu::suits_tma(p.x, p.shape.m, p.shape.k) &&
         gpu::suits_tma(p.weight, p.shape.n, p.shape.k);
}

void linear_sm90(const LinearParams& p, const Tiling& tiling, const gpu::Queue& queue) {
  const auto pipeline = PipelineParams::of(p.shape, p.x, p.weight, tiling);
  gpu::with_half_dtype(p.dtype(), [&]<class T> {
    launch_sm90<kCandidates>(p.shape, pipeline, HalfMainloop<T>(), PlainOutput<T>{p.epilogue},
                             tiling, queue);
  });
}

}  // namespace spotweld::gemm
