// out = epilogue(x @ weight^T) for 16-bit operands, on the Hopper kernel.
#include "gemm/linear_kernels.hpp"
#include "gemm/sm90/kernel.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

/// All of K adds up in the tensor cores, with one stage always queued behind the one that runs.
template <class T>
struct HalfProduct {
  template <Tile kTile>
  __device__ __forceinline__ void operator()(Pipeline<kTile>& pipeline, unsigned first_row,
                                             TileSums<kTile>& sums, auto last_started) const {
    unsigned running = 0;
#pragma unroll 1
    for (int step = 0; step < pipeline.seat().steps; ++step) {
      const auto stage = pipeline.acquire(first_row);
      wgmma_fence();
#pragma unroll
      for (int depth = 0; depth < kStepBytes; depth += kWgmmaDepthBytes) {
#pragma unroll
        for (int i = 0; i < kTile.consumer_rows() / kWgmmaRows; ++i) {
          wgmma<T, kTile.columns>(sums.data + i * kTile.columns / 2,
                                  stage.x + (i * kWgmmaRows * kStepBytes + depth),
                                  stage.weight + depth, step > 0 || depth > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) pipeline.release(running);
      running = stage.index;
    }
    last_started();
    wgmma_wait<0>();
    fence_operand(sums.data);
    pipeline.release(running);
  }
};

}  // namespace

bool suits_hopper(const LinearParams& p) {
  return suits_tma(p.x, p.shape.m, p.shape.k) && suits_tma(p.weight, p.shape.n, p.shape.k);
}

void linear_sm90(const LinearParams& p, const Tiling& tiling, const Queue& queue) {
  const auto pipeline = PipelineParams::of(p.shape, p.x, p.weight, tiling);
  with_half_dtype(p.dtype(), [&]<class T> {
    launch_hopper<kCandidates>(p.shape, pipeline, HalfProduct<T>(), PlainOutput<T>{p.epilogue},
                               tiling, queue);
  });
}

}  // namespace spotweld::gemm
