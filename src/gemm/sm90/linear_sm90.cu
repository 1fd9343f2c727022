// The 16-bit mainloop of the Hopper matmul (kernel.cuh): out = epilogue(x @ weight^T).
//
// The tensor cores accumulate all of K in FP32, and the epilogue rounds once. A matmul with N up to
// about 1536 has too few tiles to fill an H100 well, and is where this kernel does worst.
#include "gemm/linear_kernels.hpp"
#include "gemm/sm90/kernel.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

/// Issues each k-tile's WGMMAs before it waits for those of the k-tile before, so that the tensor
/// cores always have work queued. A stage is therefore released one iteration late.
template <class T>
struct HalfMainloop {
  template <Tile kTile>
  __device__ __forceinline__ void operator()(OperandPipeline<kTile>& pipeline, unsigned first_row,
                                             TileAcc<kTile>& acc, auto all_issued) const {
    unsigned previous_stage = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < pipeline.coord().k_tiles; ++k_tile) {
      const auto stage = pipeline.next_full_stage(first_row);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kTileKBytes; k += kWgmmaKBytes) {
#pragma unroll
        for (int i = 0; i < kTile.consumer_rows() / kWgmmaRows; ++i) {
          wgmma<T, kTile.columns>(acc.data + i * kTile.columns / 2,
                                  stage.x + (i * kWgmmaRows * kTileKBytes + k), stage.weight + k,
                                  k_tile > 0 || k > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) pipeline.consumer_release(previous_stage);
      previous_stage = stage.index;
    }
    all_issued();
    wgmma_wait<0>();
    fence_operand(acc.data);
    pipeline.consumer_release(previous_stage);
  }
};

}  // namespace

bool suits_sm90(const LinearParams& p) {
  return suits_tma(p.x, p.shape.m, p.shape.k) && suits_tma(p.weight, p.shape.n, p.shape.k);
}

void linear_sm90(const LinearParams& p, const Tiling& tiling, const Queue& queue) {
  const auto pipeline = PipelineParams::of(p.shape, p.x, p.weight, tiling);
  with_half_dtype(p.dtype(), [&]<class T> {
    launch_sm90<kCandidates>(p.shape, pipeline, HalfMainloop<T>(), PlainOutput<T>{p.epilogue},
                             tiling, queue);
  });
}

}  // namespace spotweld::gemm
