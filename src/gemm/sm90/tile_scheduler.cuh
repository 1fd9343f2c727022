// Which tiles a block of the Hopper kernel computes. Its cluster takes every gridDim.x-th position.
#pragma once

#include "gemm/schedule/group_order.cuh"
#include "gemm/schedule/tile_order.hpp"
#include "gemm/schedule/tiling.hpp"

namespace spotweld::gemm {

/// A block's place in its cluster, which is the grid's extent along y.
struct ClusterCoord {
  unsigned row, column, split;
  unsigned first_block;  ///< Of those with the same split, which share their loads.
  int first_step, steps;

  __device__ ClusterCoord(const ClusterShape& cluster, int all_steps)
      : row(blockIdx.y % cluster.rows),
        column(blockIdx.y / cluster.rows % cluster.columns),
        split(blockIdx.y / cluster.tiles()),
        first_block(split * cluster.tiles()),
        first_step(all_steps * split / cluster.splits),
        steps(all_steps * (split + 1) / cluster.splits - first_step) {}
};

/// A tile to compute.
struct WorkTile {
  int row, column;         ///< Where it starts.
  int first_row, end_row;  ///< Only these rows are written.
  int expert;              ///< If it is negative, there is nothing to multiply.
};

struct ScheduleParams {
  TileOrder order;
  GroupOrder group_order;  ///< It takes the place of `order`, if it has groups.
  ClusterShape cluster;

  static ScheduleParams of(const GemmShape& shape, const Tiling& tiling, const Groups& groups) {
    return {TileOrder(tiling.positions_down, tiling.positions_across, tiling.band_rows),
            {groups, static_cast<int>(shape.m),
             FastDivmod(kTiles[tiling.tile].rows * tiling.cluster.rows),
             FastDivmod(tiling.positions_across), static_cast<std::uint32_t>(tiling.band_rows)},
            tiling.cluster};
  }
};

template <Tile kTile>
class Schedule {
 public:
  __device__ Schedule(const ScheduleParams& p, const ClusterCoord& seat) : p_(p), seat_(seat) {}

  /// If so, find() reads memory, and must come after pdl_wait().
  __device__ bool is_grouped() const { return kTile.scaled && p_.group_order.groups; }

  /// A whole warp, at rising positions. Returns false past the last.
  __device__ __forceinline__ bool find(unsigned position, WorkTile& job) {
    if (position >= p_.order.size()) return false;
    const int rows = p_.group_order.rows;
    const int cluster_rows = p_.cluster.rows * kTile.rows;
    if (!is_grouped()) {
      const TileIndex index = p_.order[position];
      job = seated(index.row * cluster_rows, {0, rows, index.column, 0});
      return true;
    }
    GroupTile tile;
    if (!search_.find(p_.group_order, position, tile)) return false;
    // The last rows start early, so that TMA's boxes stay whole.
    job = seated(max(min(tile.first_row, rows - cluster_rows), 0), tile);
    return true;
  }

 private:
  __device__ WorkTile seated(int cluster_row, const GroupTile& tile) const {
    return {static_cast<int>(cluster_row + seat_.row * kTile.rows),
            static_cast<int>(tile.column * p_.cluster.columns + seat_.column) * kTile.columns,
            tile.first_row, tile.end_row, tile.expert};
  }

  const ScheduleParams& p_;
  const ClusterCoord& seat_;
  GroupSearch search_;
};

}  // namespace spotweld::gemm
