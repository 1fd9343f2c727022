// The gated Hopper matmul for 16-bit operands.
#include "gemm/linear_kernels.hpp"
#include "gemm/sm90/gated_mainloop.cuh"
#include "gemm/sm90/half_mainloop.cuh"
#include "gemm/sm90/kernel.cuh"

namespace spotweld::gemm {

void gated_linear_sm90(const LinearParams& p, Activation activation, const Tiling& tiling,
                       const gpu::Queue& queue) {
  const GemmShape shape{p.shape.m, p.shape.n / 2, p.shape.k};
  const ExpertLayout halves{2, static_cast<int>(shape.n)};
  const auto pipeline = PipelineParams::of(shape, p.x, p.weight, tiling, {}, halves);
  gpu::with_half_dtype(p.dtype(), [&]<class T> {
    launch_sm90<kGatedCandidates>(shape, pipeline,
                                  GatedMainloop<HalfMainloop<T>, T>{{}, activation, p.dtype()},
                                  PlainOutput<T>{p.epilogue}, tiling, queue);
  });
}

}  // namespace spotweld::gemm
