// How a Hopper consumer's accumulator becomes output. The kernel takes one of three paths:
//
// - TmaStore, or TmaStoreFp8 for a quantized output, applies the epilogue in registers and leaves
//   the write to TMA, so that the next mainloop starts sooner. It needs an aligned output.
// - store_through_smem() transposes through a staging tile, and takes any output and any epilogue.
// - SplitK first adds up the accumulators of the CTAs that split K.
//
// A transposed tile has its own forms of the first two, in transposed_output.cuh.
#pragma once

#include <cstdint>

#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/sm90/operand_pipeline.cuh"
#include "gemm/sm90/transposed_output.cuh"

namespace spotweld::gemm {

/// Where a consumer warp's accumulator lies in the output. It has 16 of each WGMMA's 64 rows.
template <Tile kTile>
using TileOrigin = WarpOrigin<kTile.columns, gpu::kWgmmaRows>;

/// `first_row` is the consumer's first row of the WGMMAs' A operand.
template <Tile kTile>
__device__ __forceinline__ auto origin_of(const WorkTile& work, unsigned first_row, unsigned warp) {
  if constexpr (kTile.transposed) {
    return TransposedOrigin<kTile>{work.row, work.column + int(first_row), work.end_row};
  } else {
    return TileOrigin<kTile>{work.row + first_row + warp % 4 * gpu::kMmaRows, work.column};
  }
}

/// One consumer thread's share of a tile.
template <Tile kTile>
using TileAcc = Floats<kTile.wgmmas * kTile.wgmma_registers()>;

/// Prefetches a warp's rows of the residual into L2, a lane to a row, ahead of the mainloop.
template <Tile kTile>
__device__ __forceinline__ void prefetch_residual(const Matrix& residual, const GemmShape& shape,
                                                  const TileOrigin<kTile>& origin) {
  const unsigned wgmma = gpu::lane_id() / gpu::kMmaRows;
  const std::int64_t row = origin.row + wgmma * gpu::kWgmmaRows + gpu::lane_id() % gpu::kMmaRows;
  if (!residual || wgmma >= kTile.wgmmas || row >= shape.m) return;
  prefetch_columns(residual[row], origin.column, kTile.columns, shape);
}

}  // namespace spotweld::gemm
