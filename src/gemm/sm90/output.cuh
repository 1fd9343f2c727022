// How a Hopper consumer's sums become output. There are three ways:
//
// - BoxWriter rounds them where they are and leaves the writing to TMA, so the next
//   tile starts sooner. GroupWriter does the same for a quantized output.
// - finish_warp takes any output and any epilogue.
// - finish_split first adds up the sums of the blocks that divided K.
#pragma once

#include <cstdint>

#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace spotweld::gemm {

/// Each warp of a consumer has 16 rows of every 64.
template <Tile kTile>
using TileOrigin = WarpOrigin<kTile.columns, gpu::kWgmmaRows>;

template <Tile kTile>
using TileSums = Floats<kTile.consumer_rows() * kTile.columns / gpu::kWarpgroupThreads>;

/// Asks L2 for a warp's part of the residual.
template <Tile kTile>
__device__ __forceinline__ void prefetch_residual(const Matrix& residual, const GemmShape& shape,
                                                  const TileOrigin<kTile>& origin) {
  constexpr int kStrips = kTile.consumer_rows() / gpu::kWgmmaRows;
  const unsigned strip = gpu::lane_id() / gpu::kMmaRows;
  const std::int64_t row = origin.row + strip * gpu::kWgmmaRows + gpu::lane_id() % gpu::kMmaRows;
  if (!residual || residual.first.step != 1 || strip >= kStrips || row >= shape.m) return;
  const int bytes = size_of(residual.first.dtype);
  const std::int64_t end = min(origin.column + kTile.columns, shape.n) * bytes;
#pragma unroll 1
  for (std::int64_t at = origin.column * bytes; at < end; at += 128) {
    gpu::prefetch_l2(residual[row].data + at);
  }
}

/// Every consumer thread of a cluster that divided K. Each block lays out its sums in `memory`, and
/// then finishes a share of the tile from those of all, which it adds in the order of K.
template <Tile kTile, class Output>
__device__ __forceinline__ void finish_split(const Output& output, const Region& region,
                                             const ClusterShape& cluster, const ClusterCoord& seat,
                                             const WorkTile& job, const TileSums<kTile>& sums,
                                             std::byte* memory) {
  using TileStaging = StagingTile<kTile.columns>;
  constexpr int kWidth = Output::kWidth;
#pragma unroll
  for (int part = 0; part < kTile.columns / TileStaging::kPartColumns; ++part) {
    TileStaging(memory).write(gpu::warp_id() * gpu::kMmaRows, part * TileStaging::kPartColumns,
                              sums.template part<16>(part));
  }
  gpu::cluster_sync();

  const int turns = TileStaging::template turns<kWidth>(min(job.end_row - job.row, kTile.rows));
#pragma unroll 1
  for (int turn = gpu::warp_id() * cluster.splits + seat.split; turn < turns;
       turn += kTile.tile_warps() * cluster.splits) {
    const auto spot = TileStaging::template spot<kWidth>(turn);
    Floats<8> total = {};
#pragma unroll 4
    for (int split = 0; split < cluster.splits; ++split) {
      const unsigned block = blockIdx.y + (split - seat.split) * cluster.tiles();
      total = total + TileStaging(&gpu::map_shared_rank(*memory, block)).read(spot);
    }
    output(region, job.row + spot.row, job.column + spot.column, total);
  }
}

}  // namespace spotweld::gemm
