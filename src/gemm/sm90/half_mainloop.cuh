// The 16-bit mainloop of the Hopper matmul (kernel.cuh). The tensor cores accumulate all of K in
// FP32, and the epilogue rounds once.
#pragma once

#include "gemm/sm90/output.cuh"

namespace spotweld::gemm {

/// Issues each k-tile's WGMMAs before it waits for those of the k-tile before, so that the tensor
/// cores always have work queued. A stage is therefore released one iteration late.
template <class T>
struct HalfMainloop {
  template <Tile kTile>
  __device__ __forceinline__ void operator()(OperandPipeline<kTile>& pipeline, const WorkTile& work,
                                             unsigned first_row, TileAcc<kTile>& acc,
                                             auto all_issued) const {
    acc = {};
    gpu::with_wgmma_width<kTile.min_width(), kTile.max_width()>(
        work.end_row - work.row,
        [&]<int kWidth> { multiply<kWidth>(pipeline, first_row, acc, all_issued); });
  }

 private:
  template <int kWidth, Tile kTile>
  __device__ __forceinline__ static void multiply(OperandPipeline<kTile>& pipeline,
                                                  unsigned first_row, TileAcc<kTile>& acc,
                                                  auto all_issued) {
    // In a gated, transposed tile a consumer has the same rows of each half of the weight.
    constexpr int kRowStride =
        kTile.gated && kTile.transposed ? kTile.columns / 2 : gpu::kWgmmaRows;
    unsigned previous_stage = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < pipeline.coord().k_tiles; ++k_tile) {
      const auto stage = pipeline.next_full_stage(first_row);
      gpu::wgmma_fence();
#pragma unroll
      for (int k = 0; k < kTileKBytes; k += gpu::kWgmmaKBytes) {
#pragma unroll
        for (int i = 0; i < kTile.wgmmas; ++i) {
          gpu::wgmma<T, kWidth>(acc.data + i * kTile.wgmma_registers(),
                                stage.a + (i * kRowStride * kTileKBytes + k), stage.b + k, 1);
        }
      }
      gpu::wgmma_commit();
      gpu::wgmma_wait<1>();
      pipeline.consumer_release(previous_stage, k_tile > 0);
      previous_stage = stage.index;
    }
    all_issued();
    gpu::wgmma_wait<0>();
    gpu::fence_operand(acc.data);
    pipeline.consumer_release(previous_stage);
  }
};

}  // namespace spotweld::gemm
