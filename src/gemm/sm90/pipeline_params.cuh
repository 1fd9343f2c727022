// What the host tells the Hopper matmul's pipeline: the operands' tensor maps, the layout of smem
// and the order of the tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemm/sm90/tile_scheduler.cuh"
#include "gpu/sm90/tma.cuh"

namespace spotweld::gemm {

/// The experts' weights seen as one tall matrix, in which they start `stride_rows` apart. The two
/// halves of a gated matmul's weight count as two experts.
struct ExpertLayout {
  int count = 1, stride_rows = 0;

  std::int64_t rows_spanned(std::int64_t rows_per_expert) const {
    return std::int64_t{count - 1} * stride_rows + rows_per_expert;
  }
};

/// The rows of one operand. A TMA box is one k-tile of those that one CTA loads.
struct OperandRows {
  int count, per_box;

  /// How many of the `rows` from `first` on are inside the operand.
  __device__ int valid(int first, int rows) const { return max(min(count - first, rows), 0); }
};

/// The tensor maps of one operand.
///
/// TMA is slow to zero-fill rows outside a matrix, so the last box has a map of its own with fewer
/// rows, and boxes past it are not loaded. The stale smem in their place only affects accumulator
/// elements that are never stored.
struct OperandMaps {
  gpu::TensorMap full_box, last_box;  ///< They are the same if the operand needs only one.

  static OperandMaps of(const Matrix& matrix, OperandRows rows, std::int64_t k,
                        ExpertLayout experts = {}) {
    const auto map = [&](int height) {
      return gpu::tensor_map(matrix, experts.rows_spanned(rows.count), k,
                             {height, kTileKBytes / size_of(matrix.first.dtype)});
    };
    const gpu::TensorMap first = map(std::min(rows.count, rows.per_box));
    const int rest = rows.count > rows.per_box ? rows.count % rows.per_box : 0;
    return {first, rest > 0 ? map(rest) : first};
  }

  __device__ void prefetch_descriptors() const {
    full_box.prefetch_descriptor();
    last_box.prefetch_descriptor();
  }

  /// The map for the box that starts at `row`, or null if that is past the operand.
  __device__ const gpu::TensorMap* at(int row, OperandRows rows) const {
    return row + rows.per_box <= rows.count ? &full_box : row < rows.count ? &last_box : nullptr;
  }
};

/// What a CTA needs before its first load lies close together, as each line of the parameters is a
/// miss in the constant cache.
struct PipelineParams {
  OperandMaps x_maps, weight_maps;
  OperandRows x_rows, weight_rows;
  int expert_stride_rows;
  int stages, stage_bytes, scale_bytes, scales_offset, barriers_offset;
  bool prefetches_weight, streams_weight;
  SchedulerParams scheduler;
  ClusterCoord coords[kMaxClusterCtas] = {};  ///< By rank, which is blockIdx.y.

  static PipelineParams of(const GemmShape& shape, const Matrix& x, const Matrix& weight,
                           const Tiling& tiling, const Groups& groups = {},
                           ExpertLayout experts = {}) {
    const Tile tile = kTiles[tiling.tile];
    const ClusterShape cluster = tiling.cluster;
    const OperandRows x_rows{static_cast<int>(shape.m), tiling.tile_rows};
    const OperandRows weight_rows{static_cast<int>(shape.n), tile.output().columns / cluster.rows};
    PipelineParams p{OperandMaps::of(x, x_rows, shape.k),
                     OperandMaps::of(weight, weight_rows, shape.k, experts),
                     x_rows,
                     weight_rows,
                     experts.stride_rows,
                     tiling.stages,
                     tiling.stage_bytes(),
                     tiling.scale_bytes,
                     tiling.scales_offset(),
                     tiling.barriers_offset(),
                     tiling.prefetches_weight,
                     tiling.streams_weight,
                     SchedulerParams::of(shape, tiling, groups)};
    const auto k_tiles = static_cast<int>(ceil_div(shape.k * tile.element_bytes(), kTileKBytes));
    for (int rank = 0; rank < cluster.ctas(); ++rank) {
      p.coords[rank] = ClusterCoord::of(cluster, rank, k_tiles);
    }
    return p;
  }
};

}  // namespace spotweld::gemm
