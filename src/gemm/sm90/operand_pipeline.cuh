// How the Hopper matmul's operands reach smem, whatever their dtype.
//
// A stage holds one k-tile: the tile's rows of x and then its rows of the weight, 128 swizzled
// bytes of each. The producer warp fills the stages with TMA. For FP8, the scale-loader warps add
// each k-tile's scales, which lie in an array of their own. The consumers multiply a stage when it
// is full, and then release it. The ring runs on from one work tile to the next, so the next tile's
// loads overlap this tile's epilogue.
//
// In a cluster, the CTAs that need the same rows of an operand each load an equal share of those
// rows, and multicast it to the others. L2 can also serve neighbouring SMs' requests for one line
// together, so a tile often does as well with no cluster.
#pragma once

#include <cstddef>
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
  int k_tiles, stages;
  int stage_bytes, scale_bytes, scales_offset, barriers_offset;
  bool prefetches_weight, streams_weight;

  static PipelineParams of(const GemmShape& shape, const Matrix& x, const Matrix& weight,
                           const Tiling& tiling, const Groups& groups = {},
                           ExpertLayout experts = {}) {
    const Tile tile = kTiles[tiling.tile];
    const ClusterShape cluster = tiling.cluster;
    const int weight_boxes = tile.gated ? 2 : cluster.rows;
    return {TmaOperand::of(x, shape.m, shape.k, tiling.tile_rows / cluster.columns),
            TmaOperand::of(weight, shape.n, shape.k, tile.columns / weight_boxes, experts),
            SchedulerParams::of(shape, tiling, groups),
            static_cast<int>(ceil_div(shape.k * tile.element_bytes(), kTileKBytes)),
            tiling.stages,
            tiling.stage_bytes(),
            tiling.scale_bytes,
            tiling.scales_offset(),
            tiling.barriers_offset(),
            tiling.prefetches_weight,
            tiling.streams_weight};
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
  __device__ __forceinline__ OperandPipeline(const PipelineParams& p, std::byte* smem)
      : p_(p),
        coord_(p.scheduler.cluster, p.k_tiles),
        pipeline_(barriers_in(smem), smem, coord_.first_peer, p.scheduler.cluster.tiles()) {
    Barriers& barriers = barriers_in(smem);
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
    TileScheduler<kTile> tiles = scheduler();
    if (tiles.is_grouped()) gpu::pdl_wait();
    WorkTile work;
    for (unsigned work_id = blockIdx.x; tiles.find(work_id, work); work_id += gridDim.x) {
      if (work.expert < 0) continue;
      const BoxLoad x = share_of_x(work), weight = share_of_weight(work);
      constexpr int kHalves = kTile.gated ? 2 : 1;
      // The count includes the rows that peers multicast into this CTA's stages.
      const int rows = p_.x.valid_rows(work.row, tile_rows()) +
                       kHalves * p_.weight.valid_rows(work.column, kTile.output().columns);
      if (work_id == blockIdx.x) {
        if (gpu::elect_one()) prefetch(x, weight, work);
        gpu::pdl_wait();
      }
      // This loop sets the pace of a small tile, so each kind of load has one with no branches.
      with_loader(x, [&](auto load_x) {
        with_weight_loader(weight, [&](auto load_weight) {
#pragma unroll 1
          for (int k = k_begin(); k < k_end(); k += kTileK, advance()) {
            pipeline_.producer_acquire(state_);
            const Slot slot{stage_address(), k, pipeline_.full_barrier(state_)};
            if (!gpu::elect_one()) continue;
            pipeline_.producer_expect_tx(state_, rows * kTileKBytes);
            load_x(slot);
            load_weight(slot);
          }
        });
      });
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
    static_assert(offsetof(Scales, columns) == kTile.scale_bytes());
    return *static_cast<Scales*>(__cvta_shared_to_generic(
        pipeline_.base_address() + p_.scales_offset + stage * p_.scale_bytes));
  }

  struct Stage {
    gpu::SmemDescriptor a, b;
    unsigned index;
  };

  /// The WGMMA descriptors of the current stage, full or not, with `a` at its row `first_row`.
  __device__ __forceinline__ Stage current_stage(unsigned first_row) const {
    const auto first = gpu::SmemDescriptor::at(pipeline_.base_address());
    const unsigned x = state_.index() * stage_bytes(), weight = x + tile_rows() * kTileKBytes;
    return {first + ((kTile.transposed ? weight : x) + first_row * kTileKBytes),
            first + (kTile.transposed ? x : weight), state_.index()};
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

  /// One k-tile's place in the ring.
  struct Slot {
    unsigned stage_address;
    int k;
    gpu::Mbarrier& full;

    __device__ unsigned target(const BoxLoad& box) const {
      return stage_address + box.stage_row * kTileKBytes;
    }
  };

  using Barriers = gpu::PipelineBarriers<kMaxStages>;
  static_assert(sizeof(Barriers) == kBarrierBytes);

  __device__ Barriers& barriers_in(std::byte* smem) const {
    return *reinterpret_cast<Barriers*>(smem + p_.barriers_offset);
  }
  __device__ int tile_rows() const { return scheduler().tile_rows(); }
  __device__ int stage_bytes() const {
    return kTile.transposed ? p_.stage_bytes : (kTile.rows + kTile.columns) * kTileKBytes;
  }

  __device__ unsigned stage_address() const {
    return pipeline_.base_address() + state_.index() * stage_bytes();
  }
  __device__ int k_begin() const { return coord_.first_k_tile * kTileK; }
  __device__ int k_end() const { return k_begin() + coord_.k_tiles * kTileK; }

  /// The CTAs in one row of the cluster share x.
  __device__ __forceinline__ BoxLoad share_of_x(const WorkTile& work) const {
    const int offset = p_.x.box_rows * coord_.column;
    return {p_.x.map_at(work.row + offset), work.row + offset, offset,
            p_.scheduler.row_mask << (coord_.first_peer + coord_.row)};
  }

  /// The CTAs in one column of the cluster share the weight. The two of a gated matmul take the
  /// same rows, each from its own half.
  __device__ __forceinline__ BoxLoad share_of_weight(const WorkTile& work) const {
    const int offset = p_.weight.box_rows * coord_.row;
    const int expert = kTile.gated ? coord_.row : work.expert;
    const int row = work.column + (kTile.gated ? 0 : offset);
    return {p_.weight.map_at(row), expert * p_.weight.expert_stride_rows + row,
            tile_rows() + offset,
            ((1U << p_.scheduler.cluster.rows) - 1) << (blockIdx.y - coord_.row)};
  }

  /// Prefetches are safe before pdl_wait(), so they overlap the previous kernel.
  __device__ __forceinline__ void prefetch(const BoxLoad& x, const BoxLoad& weight,
                                           const WorkTile& work) const {
    if (x.map != nullptr) x.map->prefetch_descriptor();
    if (weight.map == nullptr) return;
    weight.map->prefetch_descriptor();
    // All rows of tiles read the same weight, so only the top row prefetches it.
    if (!p_.prefetches_weight || work.row != 0) return;
#pragma unroll 1
    for (int k = k_begin(); k < k_end(); k += kTileK) weight.map->prefetch_l2(weight.row, k);
  }

  /// Calls `run(load)`, where `load(slot)` starts to load one k-tile of the box.
  template <class Run>
  __device__ __forceinline__ static void with_loader(const BoxLoad& box, Run run) {
    if (box.map == nullptr) return run([](const Slot&) {});
    if (box.multicast_mask == 1U << blockIdx.y) {
      return run([&](const Slot& at) { box.map->load(at.target(box), box.row, at.k, at.full); });
    }
    run([&](const Slot& at) {
      box.map->multicast(at.target(box), box.row, at.k, at.full, box.multicast_mask);
    });
  }

  template <class Run>
  __device__ __forceinline__ void with_weight_loader(const BoxLoad& box, Run run) const {
    if constexpr (kTile.gated) {
      if (box.map == nullptr || p_.scheduler.cluster.rows == 2) return with_loader(box, run);
      // With no peer to load the up projection's rows, a CTA loads both halves.
      run([&](const Slot& at) {
        box.map->load(at.target(box), box.row, at.k, at.full);
        box.map->load(at.target(box) + kTile.columns / 2 * kTileKBytes,
                      box.row + p_.weight.expert_stride_rows, at.k, at.full);
      });
    } else {
      if (box.map == nullptr || !p_.streams_weight) return with_loader(box, run);
      run([&](const Slot& at) { box.map->load_streamed(at.target(box), box.row, at.k, at.full); });
    }
  }

  const PipelineParams& p_;
  ClusterCoord coord_;
  gpu::MulticastPipeline<kMaxStages> pipeline_;
  gpu::PipelineState state_;
};

}  // namespace spotweld::gemm
