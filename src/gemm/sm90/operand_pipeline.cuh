// How the Hopper matmul's operands reach smem, whatever their dtype.
//
// A stage holds one k-tile: the tile's rows of x and then its rows of the weight, 128 swizzled
// bytes of each. The producer warp fills the stages with TMA. For FP8, the scale-loader warps add
// each k-tile's scales, which lie in an array of their own. The consumers multiply a stage when it
// is full, and then release it. The ring runs on from one work tile to the next, so the next tile's
// loads overlap this tile's epilogue.
//
// In a cluster, the CTAs that need the same rows of the weight each load an equal share of them,
// and multicast it to the others. Those that need the same rows of x take turns to multicast them
// all, as a tile's height need not divide among them. L2 can also serve neighbouring SMs' requests
// for one line together, so a tile often does as well with no cluster.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/sm90/pipeline_params.cuh"
#include "gpu/sm90/cluster.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace spotweld::gemm {

/// Scale-loader warps must not outnumber stages, or one could see a stale mbarrier phase.
inline constexpr int kScaleLoaderWarps = 3;

/// One thread's view of the stages, with its position among them. Each warp role has its own.
template <Tile kTile>
class OperandPipeline {
 public:
  /// The depth of a k-tile, in elements.
  static constexpr int kTileK = kTileKBytes / kTile.element_bytes();

  /// Every thread of the cluster must construct it, and call start() before it touches a stage.
  /// The stages start at `smem`.
  __device__ __forceinline__ OperandPipeline(const PipelineParams& p, std::byte* smem,
                                             unsigned warp)
      : p_(p),
        coord_(p.coords[blockIdx.y]),
        pipeline_(barriers_in(smem), smem, coord_.first_peer, p.scheduler.cluster.tiles()) {
    // A warp initializes one mbarrier at a time, whatever its lanes do, so four warps share them.
    constexpr int kShare = kMaxStages / 4;
    Barriers& barriers = barriers_in(smem);
    if (warp < 4 && gpu::elect_one()) {
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        barriers.full[kShare * warp + i].init(1 + kScaleArrivals);
        barriers.empty[kShare * warp + i].init(kTile.tile_warps() *
                                               (p.scheduler.cluster.tiles() + kScaleArrivals));
      }
      if constexpr (kTile.grouped) {
        static_assert(WorkRing::kSlots == 4);
        barriers.work_ring.barriers.full[warp].init(1);
        barriers.work_ring.barriers.empty[warp].init(kTile.threads() - gpu::kWarpSize);
      }
      gpu::fence_mbarrier_init();
    }
    if (has_peers()) gpu::cluster_arrive();
  }

  /// Waits for the mbarriers of this CTA and its peers, and for the previous kernel. A CTA that
  /// fills its SM starts only as that kernel ends, so each role does what it can before this.
  __device__ __forceinline__ void start() const {
    if (has_peers()) {
      gpu::cluster_wait();
    } else {
      gpu::NamedBarrier{7, kTile.threads()}.sync();
    }
    gpu::pdl_wait();
  }

  __device__ const ClusterCoord& coord() const { return coord_; }
  __device__ TileScheduler<kTile> scheduler() const {
    return {p_.scheduler, coord_, barriers().work_ring};
  }

  /// The body of the producer warp.
  __device__ __forceinline__ void produce() {
    TileScheduler<kTile> tiles = scheduler();
    if (kTile.grouped) start();
    WorkTile work;
    for (unsigned work_id = blockIdx.x; tiles.find(work_id, work); work_id += gridDim.x) {
      if (work.expert < 0) continue;
      const BoxLoad x = share_of_x(work), weight = share_of_weight(work);
      constexpr int kHalves = kTile.gated ? 2 : 1;
      // The count includes the rows that peers multicast into this CTA's stages.
      const int rows = p_.x_rows.valid(work.row, tile_rows()) +
                       kHalves * p_.weight_rows.valid(work.column, kTile.output().columns);
      if (!kTile.grouped && work_id == blockIdx.x) {
        prefetch(weight, work);
        start();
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
    // This CTA's smem must stay alive until its peers have released every stage.
#pragma unroll 1
    for (int i = 0; has_peers() && i < p_.stages; ++i, advance())
      pipeline_.producer_acquire(state_);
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
    const gpu::TensorMap* map;         ///< Null if the share is outside the operand.
    int row;                           ///< Its first row in the operand.
    int stage_row;                     ///< Its first row in a stage.
    unsigned multicast_mask;           ///< A bit for each CTA that receives it.
    unsigned turn_mask = 0, turn = 0;  ///< It loads the k-tiles whose `k & turn_mask` is `turn`.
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

  struct Barriers : gpu::PipelineBarriers<kMaxStages> {
    WorkRing work_ring;
  };
  static_assert(sizeof(Barriers) == kBarrierBytes);

  __device__ Barriers& barriers_in(std::byte* smem) const {
    return *reinterpret_cast<Barriers*>(smem + p_.barriers_offset);
  }
  __device__ Barriers& barriers() const {
    return *static_cast<Barriers*>(
        __cvta_shared_to_generic(pipeline_.base_address() + p_.barriers_offset));
  }
  __device__ bool has_peers() const { return p_.scheduler.cluster.tiles() > 1; }
  __device__ int tile_rows() const { return scheduler().tile_rows(); }
  __device__ int stage_bytes() const {
    return kTile.transposed ? p_.stage_bytes : (kTile.rows + kTile.columns) * kTileKBytes;
  }

  __device__ unsigned stage_address() const {
    return pipeline_.base_address() + state_.index() * stage_bytes();
  }
  __device__ int k_begin() const { return coord_.first_k_tile * kTileK; }
  __device__ int k_end() const { return k_begin() + coord_.k_tiles * kTileK; }

  /// The CTAs in one row of the cluster share x. Their number is a power of two.
  __device__ __forceinline__ BoxLoad share_of_x(const WorkTile& work) const {
    return {p_.x_maps.at(work.row, p_.x_rows),
            work.row,
            0,
            coord_.row_mask,
            (p_.scheduler.cluster.columns - 1U) * kTileK,
            coord_.column * kTileK};
  }

  /// The CTAs in one column of the cluster share the weight. Of a gated one this is the gate's
  /// half.
  __device__ __forceinline__ BoxLoad share_of_weight(const WorkTile& work) const {
    const int offset = p_.weight_rows.per_box * coord_.row, row = work.column + offset;
    return {p_.weight_maps.at(row, p_.weight_rows), work.expert * p_.expert_stride_rows + row,
            tile_rows() + offset, coord_.column_mask};
  }

  /// A prefetch is safe before pdl_wait(), so it overlaps the previous kernel. All rows of tiles
  /// read the same weight, so only the top row prefetches it.
  __device__ __forceinline__ void prefetch(const BoxLoad& weight, const WorkTile& work) const {
    if (!p_.prefetches_weight || weight.map == nullptr || work.row != 0 || !gpu::elect_one())
      return;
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
      if ((at.k & box.turn_mask) != box.turn) return;
      box.map->multicast(at.target(box), box.row, at.k, at.full, box.multicast_mask);
    });
  }

  template <class Run>
  __device__ __forceinline__ void with_weight_loader(const BoxLoad& box, Run run) const {
    if constexpr (kTile.gated) {
      if (box.map == nullptr) return with_loader(box, run);
      run([&](const Slot& at) {
        box.map->load(at.target(box), box.row, at.k, at.full);
        box.map->load(at.target(box) + kTile.columns / 2 * kTileKBytes,
                      box.row + p_.expert_stride_rows, at.k, at.full);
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
