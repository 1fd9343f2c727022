// How a Hopper consumer's accumulator becomes output. The kernel takes one of three paths:
//
// - TmaStore, or TmaStoreFp8 for a quantized output, applies the epilogue in registers and leaves
//   the write to TMA, so that the next mainloop starts sooner. It needs an aligned output.
// - store_through_smem() transposes through a staging tile, and takes any output and any epilogue.
// - reduce_split_k(), below, first adds up the accumulators of the CTAs that split K.
#pragma once

#include <cstdint>

#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/sm90/operand_pipeline.cuh"

namespace spotweld::gemm {

/// Where a consumer warp's accumulator lies in the output. It has 16 of each WGMMA's 64 rows.
template <Tile kTile>
using TileOrigin = WarpOrigin<kTile.columns, gpu::kWgmmaRows>;

/// One consumer thread's share of a tile.
template <Tile kTile>
using TileAcc = Floats<kTile.consumer_rows() * kTile.columns / gpu::kWarpgroupThreads>;

/// Prefetches a warp's rows of the residual into L2, a lane to a row, ahead of the mainloop.
template <Tile kTile>
__device__ __forceinline__ void prefetch_residual(const Matrix& residual, const GemmShape& shape,
                                                  const TileOrigin<kTile>& origin) {
  constexpr int kWgmmas = kTile.consumer_rows() / gpu::kWgmmaRows;
  const unsigned wgmma = gpu::lane_id() / gpu::kMmaRows;
  const std::int64_t row = origin.row + wgmma * gpu::kWgmmaRows + gpu::lane_id() % gpu::kMmaRows;
  if (!residual || residual.first.step != 1 || wgmma >= kWgmmas || row >= shape.m) return;
  const int bytes = size_of(residual.first.dtype);
  const std::int64_t end = min(origin.column + kTile.columns, shape.n) * bytes;
#pragma unroll 1
  for (std::int64_t byte = origin.column * bytes; byte < end; byte += 128) {
    gpu::prefetch_l2(residual[row].data + byte);
  }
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
#pragma unroll
  for (int i = 0; i < kTile.columns / TileStaging::kFragmentColumns; ++i) {
    TileStaging(smem).write(gpu::warp_id() * gpu::kMmaRows, i * TileStaging::kFragmentColumns,
                            acc.template part<16>(i));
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
