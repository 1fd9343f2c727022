// Which work tiles a CTA of the Hopper matmul computes.
//
// A cluster computes one cluster tile at a time, and those are numbered by work id. The schedule is
// static: cluster blockIdx.x takes every gridDim.x-th id. Each warp finds its work tiles by itself,
// except in a grouped matmul. That search is slow, so the producer, which runs ahead, does it once
// and passes the tiles on through smem.
#pragma once

#include "gemm/schedule/group_order.cuh"
#include "gemm/schedule/tile_order.hpp"
#include "gemm/schedule/tiling.hpp"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tma.cuh"

namespace spotweld::gemm {

/// A CTA's coordinates in its cluster, and the k-tiles of its split. The host works them out for
/// every rank, because the divisions would delay a CTA's first load.
struct ClusterCoord {
  unsigned row, column, split;
  unsigned first_peer;             ///< The lowest rank in this split, whose CTAs share their loads.
  unsigned row_mask, column_mask;  ///< A bit for each peer in this CTA's row, and in its column.
  int first_k_tile, k_tiles;

  static ClusterCoord of(const ClusterShape& cluster, unsigned rank, int total_k_tiles) {
    const unsigned row = rank % cluster.rows, split = rank / cluster.tiles();
    const unsigned first_peer = split * cluster.tiles();
    unsigned row_mask = 0;
    for (int i = 0; i < cluster.columns; ++i)
      row_mask |= 1U << (first_peer + i * cluster.rows + row);
    const auto k_tile_at = [&](unsigned at) { return int(total_k_tiles * at / cluster.splits); };
    return {row,
            rank / cluster.rows % cluster.columns,
            split,
            first_peer,
            row_mask,
            ((1U << cluster.rows) - 1) << (rank - row),
            k_tile_at(split),
            k_tile_at(split + 1) - k_tile_at(split)};
  }
};

/// One CTA's tile of the output.
struct WorkTile {
  int row, column;         ///< The tile's top left corner.
  int first_row, end_row;  ///< Only these rows are written.
  int expert;              ///< A negative expert has no mainloop: see fill_value().
};

struct SchedulerParams {
  TileOrder order;
  ClusterShape cluster;
  int tile_rows;
  GroupOrder group_order;  ///< Replaces `order` in a grouped matmul.

  static SchedulerParams of(const GemmShape& shape, const Tiling& tiling, const Groups& groups) {
    return {TileOrder(tiling.cluster_tiles_m, tiling.cluster_tiles_n, tiling.band_rows),
            tiling.cluster,
            tiling.tile_rows,
            {static_cast<int>(shape.m), groups, FastDivmod(tiling.tile_rows * tiling.cluster.rows),
             FastDivmod(tiling.cluster_tiles_n), static_cast<std::uint32_t>(tiling.band_rows)}};
  }
};

/// The ring in smem that carries a grouped matmul's work tiles. One with no rows ends them.
struct WorkRing {
  static constexpr int kSlots = 4;

  gpu::PipelineBarriers<kSlots> barriers;
  WorkTile tiles[kSlots];
};

/// Whole warps make each call, with work ids that never decrease.
template <Tile kTile>
class TileScheduler {
 public:
  __device__ TileScheduler(const SchedulerParams& p, const ClusterCoord& coord, WorkRing& ring)
      : p_(p), coord_(coord), ring_(ring) {}

  __device__ int tile_rows() const { return kTile.transposed ? p_.tile_rows : kTile.rows; }

  /// Gets this CTA's tile for a work id, or returns false if there is none. The producer calls
  /// this. In a grouped matmul it reads the offsets, so it must come after pdl_wait().
  __device__ __forceinline__ bool find(unsigned work_id, WorkTile& work) {
    if constexpr (!kTile.grouped) return find_dense(work_id, work);
    GroupTile tile = {};
    const bool exists = work_id < p_.order.size() && search_.find(p_.group_order, work_id, tile);
    // A group can start at any row, but OperandMaps' short box only fits an aligned tile. So a tile
    // that would pass the end of x is moved up, and its extra rows are not written.
    const int last_start = p_.group_order.rows - p_.cluster.rows * kTile.rows;
    work = work_tile(max(min(tile.first_row, last_start), 0), tile);
    ring_.barriers.empty[slot_.index()].wait(slot_.phase() ^ 1);
    if (gpu::elect_one()) {
      ring_.tiles[slot_.index()] = work;
      ring_.barriers.full[slot_.index()].arrive();
    }
    slot_.next(WorkRing::kSlots);
    return exists;
  }

  /// The form of find() for the other warps. In a grouped matmul they must ask for every id.
  __device__ __forceinline__ bool follow(unsigned work_id, WorkTile& work) {
    if constexpr (!kTile.grouped) return find_dense(work_id, work);
    ring_.barriers.full[slot_.index()].wait(slot_.phase());
    const auto [row, column, first_row, end_row, expert] = ring_.tiles[slot_.index()];
    // A reduction leaves its result in a uniform register, which the mainloop can spare.
    const auto uniform = [](int value) { return __reduce_max_sync(gpu::kFullMask, value); };
    work = {uniform(row), uniform(column), uniform(first_row), uniform(end_row), uniform(expert)};
    ring_.barriers.empty[slot_.index()].arrive();
    slot_.next(WorkRing::kSlots);
    return __any_sync(gpu::kFullMask, end_row > 0);
  }

 private:
  __device__ __forceinline__ bool find_dense(unsigned work_id, WorkTile& work) const {
    if (work_id >= p_.order.size()) return false;
    const int rows = p_.group_order.rows;
    const TileIndex index = p_.order[work_id];
    work = work_tile(index.row * p_.cluster.rows * tile_rows(), {0, rows, index.column, 0});
    if (kTile.transposed) work.end_row = min(work.row + tile_rows(), rows);
    return true;
  }

  __device__ WorkTile work_tile(int cluster_row, const GroupTile& tile) const {
    constexpr int kColumns = kTile.output().columns;
    return {static_cast<int>(cluster_row + coord_.row * tile_rows()),
            static_cast<int>(tile.column * p_.cluster.columns + coord_.column) * kColumns,
            tile.first_row, tile.end_row, tile.expert};
  }

  const SchedulerParams& p_;
  const ClusterCoord& coord_;
  WorkRing& ring_;
  gpu::PipelineState slot_;
  GroupSearch search_;
};

}  // namespace spotweld::gemm
