// How the Hopper matmul's operands reach smem, whatever their dtype.
//
// A stage holds one k-tile: the tile's rows of x and then its rows of the weight, 128 swizzled
// bytes of each. The producer warp fills the stages with TMA. For FP8, the scale-loader warps add
// each k-tile's scales, which lie in an array of their own. The consumers multiply a stage when it
// is full, and then release it. The ring runs on from one work tile to the next, so the next tile's
// loads overlap this tile's epilogue.
//
// In a cluster, the CTAs that need the same rows of an operand each load an equal share of those
// rows, and multicast it to the others.
#pragma once

#include <cstdint>

#include "gemm/sm90/tile_scheduler.cuh"
#include "gpu/sm90/cluster.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace spotweld::gemm {

/// The experts' weights seen as one tall matrix, in which they start `stride_rows` apart. The two
/// halves of a gated matmul's weight count as two experts.
struct ExpertLayout {
  int count = 1, stride_rows = 0;

  std::int64_t rows_spanned(std::int64_t rows_per_expert) const {
    return std::int64_t{count - 1} * stride_rows + rows_per_expert;
  }
};

/// The tensor maps of one operand. A TMA box is one k-tile of the rows that one CTA loads.
///
/// TMA is slow to zero-fill rows outside a matrix, so the last box has a map of its own with fewer
/// rows, and boxes past it are not loaded. The stale smem in their place only affects accumulator
/// elements that are never stored.
struct TmaOperand {
  gpu::TensorMap full_box, last_box;
  int rows, box_rows;
  int expert_stride_rows;

  static TmaOperand of(const Matrix& matrix, std::int64_t rows, std::int64_t k, int box_rows,
                       ExpertLayout experts = {}) {
    const auto map = [&](int height) {
      return gpu::tensor_map(matrix, experts.rows_spanned(rows), k,
                             {height, kTileKBytes / size_of(matrix.first.dtype)});
    };
    const int last_rows = rows % box_rows;
    return {rows >= box_rows ? map(box_rows) : gpu::TensorMap(),
            last_rows ? map(last_rows) : gpu::TensorMap(), static_cast<int>(rows), box_rows,
            experts.stride_rows};
  }

  /// How many of the `count` rows from `first` on are inside the operand.
  __device__ int valid_rows(int first, int count) const { return max(min(rows - first, count), 0); }

  /// The map for the box that starts at `row`, or null if that is past the operand.
  __device__ const gpu::TensorMap* map_at(int row) const {
    return row + box_rows <= rows ? &full_box : row < rows ? &last_box : nullptr;
  }
};

struct PipelineParams {
  TmaOperand x, weight;
  SchedulerParams scheduler;
  int k_tiles, stages, scales_offset;
  bool prefetches_weight;

  static PipelineParams of(const GemmShape& shape, const Matrix& x, const Matrix& weight,
                           const Tiling& tiling, const Groups& groups = {},
                           ExpertLayout experts = {}) {
    const Tile tile = kTiles[tiling.tile];
    const ClusterShape cluster = tiling.cluster;
    return {TmaOperand::of(x, shape.m, shape.k, tile.rows / cluster.columns),
            TmaOperand::of(weight, shape.n, shape.k, tile.columns / cluster.rows, experts),
            SchedulerParams::of(shape, tiling, groups),
            static_cast<int>(ceil_div(shape.k * tile.element_bytes(), kTileKBytes)),
            tiling.stages,
            tiling.scales_offset(),
            tiling.prefetches_weight};
  }
};

/// Scale-loader warps must not outnumber stages, or one could see a stale mbarrier phase.
inline constexpr int kScaleLoaderWarps = 3;

/// One thread's view of the stages, with its position among them. Each warp role has its own.
template <Tile kTile>
class OperandPipeline {
 public:
  /// The depth of a k-tile, in elements.
  static constexpr int kTileK = kTileKBytes / kTile.element_bytes();

  /// Every thread of the cluster must construct it. The stages start at `smem`.
  __device__ __forceinline__ OperandPipeline(const PipelineParams& p,
                                             gpu::PipelineBarriers<kMaxStages>& barriers,
                                             std::byte* smem)
      : p_(p),
        coord_(p.scheduler.cluster, p.k_tiles),
        pipeline_(barriers, smem, coord_.first_peer, p.scheduler.cluster.tiles()) {
    if (threadIdx.x < p.stages) {
      barriers.full[threadIdx.x].init(1 + kScaleArrivals);
      barriers.empty[threadIdx.x].init(kTile.tile_warps() *
                                       (p.scheduler.cluster.tiles() + kScaleArrivals));
      gpu::fence_mbarrier_init();
    }
    gpu::cluster_sync();
  }

  __device__ const ClusterCoord& coord() const { return coord_; }
  __device__ TileScheduler<kTile> scheduler() const { return {p_.scheduler, coord_}; }

  /// The body of the producer warp.
  __device__ __forceinline__ void produce() {
    const ClusterShape cluster = p_.scheduler.cluster;
    const int x_offset = p_.x.box_rows * coord_.column;
    const int weight_offset = p_.weight.box_rows * coord_.row;
    // The CTAs in one row of the cluster share x, and those in one column share the weight.
    unsigned x_mask = 0;
    for (int i = 0; i < cluster.columns; ++i) x_mask |= 1 << i * cluster.rows;
    x_mask <<= coord_.first_peer + coord_.row;
    const unsigned weight_mask = ((1 << cluster.rows) - 1) << (blockIdx.y - coord_.row);
    const int k_begin = coord_.first_k_tile * kTileK;
    const int k_end = k_begin + coord_.k_tiles * kTileK;

    TileScheduler<kTile> tiles = scheduler();
    if (tiles.is_grouped()) gpu::pdl_wait();
    WorkTile work;
    for (unsigned work_id = blockIdx.x; tiles.find(work_id, work); work_id += gridDim.x) {
      if (work.expert < 0) continue;
      const BoxLoad x{p_.x.map_at(work.row + x_offset), work.row + x_offset, x_offset, x_mask};
      // The two CTAs of a gated matmul take the same rows, each from its own half of the weight.
      const int expert = kTile.gated ? coord_.row : work.expert;
      const int row_in_tile = kTile.gated ? 0 : weight_offset;
      const BoxLoad weight{p_.weight.map_at(work.column + row_in_tile),
                           expert * p_.weight.expert_stride_rows + work.column + row_in_tile,
                           kTile.rows + weight_offset, weight_mask};
      constexpr int kHalves = kTile.gated ? 2 : 1;
      const int loaded_rows = p_.x.valid_rows(work.row, kTile.rows) +
                              kHalves * p_.weight.valid_rows(work.column, kTile.columns / kHalves);
      if (work_id == blockIdx.x) {
        // Prefetches are safe before pdl_wait(), so they overlap the previous kernel.
        if (gpu::elect_one()) {
          if (x.map != nullptr) x.map->prefetch_descriptor();
          if (weight.map != nullptr) weight.map->prefetch_descriptor();
          // All rows of tiles read the same weight, so only the top row prefetches it.
          if (p_.prefetches_weight && weight.map != nullptr && work.row == 0) {
            for (int k = k_begin; k < k_end; k += kTileK) weight.map->prefetch_l2(weight.row, k);
          }
        }
        gpu::pdl_wait();
      }
#pragma unroll 1
      for (int k = k_begin; k < k_end; k += kTileK) {
        pipeline_.producer_acquire(state_);
        if (gpu::elect_one()) {
          // The count includes the bytes that peers multicast into this stage.
          pipeline_.producer_expect_tx(state_, loaded_rows * kTileKBytes);
          load(x, k);
          load(weight, k);
        }
        advance();
      }
    }
  }

  /// A scale-loader warp waits for its stage to be empty, fills in the scales with `write(scales)`,
  /// and moves on to its next stage.
  template <class Scales, class Write>
  __device__ __forceinline__ void produce_scales(Write write) {
    pipeline_.producer_acquire(state_);
    write(scales<Scales>(state_.index()));
    pipeline_.producer_commit(state_);
    advance(kScaleLoaderWarps);
  }

  /// The scales that belong to a stage.
  template <class Scales>
  __device__ Scales& scales(unsigned stage) const {
    static_assert(sizeof(Scales) == kTile.scale_bytes());
    return static_cast<Scales*>(
        __cvta_shared_to_generic(pipeline_.stage_address(0) + p_.scales_offset))[stage];
  }

  struct Stage {
    gpu::SmemDescriptor x, weight;
    unsigned index;
  };

  /// The WGMMA descriptors of the current stage, full or not, with `x` at the tile's `first_row`.
  __device__ __forceinline__ Stage current_stage(unsigned first_row) const {
    const auto first = gpu::SmemDescriptor::at(pipeline_.stage_address(0));
    const unsigned offset = state_.index() * kTile.stage_bytes();
    return {first + (offset + first_row * kTileKBytes), first + (offset + kTile.rows * kTileKBytes),
            state_.index()};
  }

  __device__ __forceinline__ bool consumer_test_wait() {
    return pipeline_.consumer_test_wait(state_);
  }
  __device__ __forceinline__ void consumer_wait() { pipeline_.consumer_wait(state_); }

  /// Waits until the current stage is full, moves past it, and returns it.
  __device__ __forceinline__ Stage next_full_stage(unsigned first_row) {
    consumer_wait();
    const Stage stage = current_stage(first_row);
    advance();
    return stage;
  }

  /// Releases a stage to every producer that writes to it, unless `predicate` is false. Each warp
  /// that has read the stage calls this.
  __device__ __forceinline__ void consumer_release(unsigned stage, bool predicate = true) {
    if (kTile.scaled && predicate) pipeline_.consumer_release(stage);
    pipeline_.consumer_release_peers(stage, predicate);
  }

  /// Moves past the stages of a work tile that belongs to the other ping-pong consumer.
  __device__ __forceinline__ void skip_work_tile() { state_.skip(coord_.k_tiles, p_.stages); }

  /// `count` must not exceed the number of stages.
  __device__ __forceinline__ void advance(unsigned count = 1) { state_.advance(count, p_.stages); }

 private:
  /// Each lane that writes or reads a stage's scales makes its own arrival. That costs no more than
  /// a __syncwarp() and one lane's arrival, and compute-sanitizer's racecheck can follow it.
  static constexpr int kScaleArrivals = kTile.scaled ? gpu::kWarpSize : 0;

  /// This CTA's share of an operand's tile.
  struct BoxLoad {
    const gpu::TensorMap* map;  ///< Null if the share is outside the operand.
    int row;                    ///< Its first row in the operand.
    int stage_row;              ///< Its first row in a stage.
    unsigned multicast_mask;    ///< A bit for each CTA that receives it.
  };

  __device__ __forceinline__ void load(const BoxLoad& box, int k) {
    if (box.map == nullptr) return;
    const unsigned target = pipeline_.stage_address(state_.index()) + box.stage_row * kTileKBytes;
    gpu::Mbarrier& full = pipeline_.full_barrier(state_);
    if (box.multicast_mask == 1U << blockIdx.y) return box.map->load(target, box.row, k, full);
    box.map->multicast(target, box.row, k, full, box.multicast_mask);
  }

  const PipelineParams& p_;
  ClusterCoord coord_;
  gpu::MulticastPipeline<kMaxStages, kTile.stage_bytes()> pipeline_;
  gpu::PipelineState state_;
};

}  // namespace spotweld::gemm
