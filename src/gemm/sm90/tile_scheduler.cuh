// Which work tiles a CTA of the Hopper matmul computes.
//
// A cluster computes one cluster tile at a time, and those are numbered by work id. The schedule is
// static: cluster blockIdx.x takes every gridDim.x-th id. Each warp finds its work tiles by itself,
// so the warp roles need not tell each other.
#pragma once

#include "gemm/schedule/group_order.cuh"
#include "gemm/schedule/tile_order.hpp"
#include "gemm/schedule/tiling.hpp"

namespace spotweld::gemm {

/// A CTA's coordinates in its cluster, and the k-tiles of its split. Its rank is blockIdx.y.
struct ClusterCoord {
  unsigned row, column, split;
  unsigned first_peer;  ///< The lowest rank in this split, whose CTAs share their loads.
  int first_k_tile, k_tiles;

  __device__ ClusterCoord(const ClusterShape& cluster, int total_k_tiles)
      : row(blockIdx.y % cluster.rows),
        column(blockIdx.y / cluster.rows % cluster.columns),
        split(blockIdx.y / cluster.tiles()),
        first_peer(split * cluster.tiles()),
        first_k_tile(total_k_tiles * split / cluster.splits),
        k_tiles(total_k_tiles * (split + 1) / cluster.splits - first_k_tile) {}
};

/// One CTA's tile of the output.
struct WorkTile {
  int row, column;         ///< The tile's top left corner.
  int first_row, end_row;  ///< Only these rows are written.
  int expert;              ///< A negative expert has no mainloop: see fill_value().
};

struct SchedulerParams {
  TileOrder order;
  GroupOrder group_order;  ///< Replaces `order` in a grouped matmul.
  ClusterShape cluster;
  int tile_rows;
  unsigned row_mask;  ///< A bit for each CTA in the first row of a cluster.

  static SchedulerParams of(const GemmShape& shape, const Tiling& tiling, const Groups& groups) {
    unsigned row_mask = 0;
    for (int i = 0; i < tiling.cluster.columns; ++i) row_mask |= 1U << i * tiling.cluster.rows;
    return {TileOrder(tiling.cluster_tiles_m, tiling.cluster_tiles_n, tiling.band_rows),
            {groups, static_cast<int>(shape.m), FastDivmod(tiling.tile_rows * tiling.cluster.rows),
             FastDivmod(tiling.cluster_tiles_n), static_cast<std::uint32_t>(tiling.band_rows)},
            tiling.cluster,
            tiling.tile_rows,
            row_mask};
  }
};

template <Tile kTile>
class TileScheduler {
 public:
  __device__ TileScheduler(const SchedulerParams& p, const ClusterCoord& coord)
      : p_(p), coord_(coord) {}

  /// In a grouped matmul, find() reads the offsets, so it must come after pdl_wait().
  __device__ bool is_grouped() const {
    return kTile.scaled && !kTile.transposed && p_.group_order.groups;
  }

  __device__ int tile_rows() const { return kTile.transposed ? p_.tile_rows : kTile.rows; }

  /// Finds this CTA's tile for a work id, or returns false if there is none. The whole warp calls
  /// this, with ids that never decrease.
  __device__ __forceinline__ bool find(unsigned work_id, WorkTile& work) {
    if (work_id >= p_.order.size()) return false;
    const int rows = p_.group_order.rows;
    const int cluster_rows = p_.cluster.rows * tile_rows();
    if (!is_grouped()) {
      const TileIndex index = p_.order[work_id];
      work = work_tile(index.row * cluster_rows, {0, rows, index.column, 0});
      if (kTile.transposed) work.end_row = min(work.row + tile_rows(), rows);
      return true;
    }
    GroupTile tile;
    if (!search_.find(p_.group_order, work_id, tile)) return false;
    // A group can start at any row, but TmaOperand's short box only fits an aligned tile. So a tile
    // that would pass the end of x is moved up, and its extra rows are not written.
    work = work_tile(max(min(tile.first_row, rows - cluster_rows), 0), tile);
    return true;
  }

 private:
  __device__ WorkTile work_tile(int cluster_row, const GroupTile& tile) const {
    constexpr int kColumns = kTile.output().columns;
    return {static_cast<int>(cluster_row + coord_.row * tile_rows()),
            static_cast<int>(tile.column * p_.cluster.columns + coord_.column) * kColumns,
            tile.first_row, tile.end_row, tile.expert};
  }

  const SchedulerParams& p_;
  const ClusterCoord& coord_;
  GroupSearch search_;
};

}  // namespace spotweld::gemm
