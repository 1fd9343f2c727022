// How a Hopper consumer's accumulator becomes output. The kernel takes one of three paths:
//
// - TmaStore, or TmaStoreFp8 for a quantized output, applies the epilogue in registers and leaves
//   the write to TMA, so that the next mainloop starts sooner. It needs an aligned output.
// - store_through_smem() transposes through a staging tile, and takes any output and any epilogue.
// - reduce_split_k(), below, first adds up the accumulators of the CTAs that split K.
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

/// The split-K reduction, which every consumer thread of the cluster must call. Each CTA writes its
/// accumulators to its own smem. It then takes a share of the tile, adds that up over all the
/// splits in the order of K, and passes it to the Output.
template <Tile kTile, class Output>
__device__ __forceinline__ void reduce_split_k(const Output& output, const Region& region,
                                               const ClusterShape& cluster,
                                               const ClusterCoord& coord, const WorkTile& work,
                                               const TileAcc<kTile>& acc, std::byte* smem) {
  using TileStaging = StagingTile<kTile.columns>;
  constexpr int kWidth = Output::kWidth;
  constexpr int kFragments = kTile.wgmma_registers() / 16;
  const unsigned warp = gpu::warp_id();
  const unsigned first_row = warp / 4 * kTile.consumer_rows() + warp % 4 * gpu::kMmaRows;
#pragma unroll
  for (int i = 0; i < kTile.wgmmas * kFragments; ++i) {
    // These are the fragment's coordinates in the accumulator, whether that is transposed or not.
    const unsigned row = first_row + i / kFragments * gpu::kWgmmaRows;
    const int column = i % kFragments * TileStaging::kFragmentColumns;
    if constexpr (!kTile.transposed) {
      TileStaging(smem).write(row, column, acc.template part<16>(i));
    } else if (work.row + column < work.end_row) {
      TileStaging(smem).write_transposed(column, row, acc.template part<16>(i));
    }
  }
  gpu::cluster_sync();

  const int iterations =
      TileStaging::template iterations<kWidth>(min(work.end_row - work.row, kTile.rows));
#pragma unroll 1
  for (int iteration = gpu::warp_id() * cluster.splits + coord.split; iteration < iterations;
       iteration += kTile.tile_warps() * cluster.splits) {
    const auto at = TileStaging::template lane_coord<kWidth>(iteration);
    Floats<8> total = {};
#pragma unroll 4
    for (int split = 0; split < cluster.splits; ++split) {
      const unsigned rank = blockIdx.y + (split - coord.split) * cluster.tiles();
      total = total + TileStaging(&gpu::map_shared_rank(*smem, rank)).read(at);
    }
    output(region, work.row + at.row, work.column + at.column, total);
  }
}

}  // namespace spotweld::gemm
