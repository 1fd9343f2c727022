// The warp roles and the pipelines that Hopper's two prefill kernels share.
//
// The kernels are persistent, with one CTA on each SM, and a work tile is 128 rows.
//
//   Warps 0 to 7    Two consumer warpgroups, which own 64 rows each.
//   Warp 8          The scheduler. It finds the next work tile, and announces it to the other
//                   warps through a small ring.
//   Warps 9 to 11   The loaders, which take turns to fill a ring with K and V tiles. Two of
//                   them also gather the queries, each for one warpgroup.
//
// The tiles of keys are visited from last to first, because a causal row usually has its largest
// scores among its last keys.
#pragma once

#include <algorithm>

#include "attention/gather.cuh"
#include "attention/schedule.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace spotweld::fmha {

inline constexpr int kConsumerWarps = 8, kLoaderWarps = 3;
inline constexpr int kSm90Threads = (kConsumerWarps + 1 + kLoaderWarps) * gpu::kWarpSize;
inline constexpr int kSm90Rows = 2 * gpu::kWgmmaRows;

/// The tiles of keys that a work tile visits. There is always at least one.
struct KeyTiles {
  int top, bottom;  ///< The first keys of the first and of the last tile to visit.
  KeyRange unmasked;
};

/// A work tile as the scheduler announces it, in smem.
struct ScheduledTile : WorkTile {
  KeyTiles keys;
  ScoreScale scale;
};

/// The stages of one turn: a tile's V, and the next tile's K.
struct StagePair {
  unsigned v, k;
};

/// The layout of smem, for rows of Q of kQRowBytes and ring stages of kStageBytes.
template <int kQRowBytes, int kStageBytes_>
struct Sm90Smem {
  using QTile = SwizzledTile<gpu::kWgmmaRows, kQRowBytes>;  ///< One for each consumer warpgroup.
  static constexpr int kStageBytes = kStageBytes_;
  static constexpr int kStages = std::min((226 * 1024 - 2 * QTile::kBytes) / kStageBytes, 8);
  static constexpr int kBytes = 2 * QTile::kBytes + kStages * kStageBytes;
};

/// One thread's view of the three pipelines, which carry work tiles, queries, and K and V tiles.
/// Whole warps make each call.
template <class Smem>
class Sm90Pipelines {
  static constexpr int kWorkSlots = 3;
  using QTile = typename Smem::QTile;

 public:
  struct Storage {
    gpu::PipelineBarriers<kWorkSlots> work;
    gpu::PipelineBarriers<2> q;
    gpu::PipelineBarriers<Smem::kStages> kv;
    alignas(16) std::byte tiles[kWorkSlots][sizeof(ScheduledTile)];
  };

  /// Every thread of the CTA must construct it.
  __device__ __forceinline__ Sm90Pipelines(Storage& storage, std::byte* smem)
      : storage_(storage),
        q_tiles_(gpu::smem_address(smem)),
        kv_(storage.kv, smem + 2 * QTile::kBytes) {
    const auto init = [](auto& barriers, unsigned producers, unsigned consumers) {
      if (threadIdx.x >= std::size(barriers.full)) return;
      barriers.full[threadIdx.x].init(producers);
      barriers.empty[threadIdx.x].init(consumers);
    };
    // Every thread releases a work tile and its queries, and one for each warp releases a stage.
    init(storage.work, 1, (kConsumerWarps + kLoaderWarps) * gpu::kWarpSize);
    init(storage.q, gpu::kWarpSize, gpu::kWarpgroupThreads);
    init(storage.kv, 1, kConsumerWarps);
    gpu::fence_mbarrier_init();
    __syncthreads();
  }

  // For the scheduler.

  /// Runs until there is no more work. `q` has rows of `q_bytes`, and a tile of keys has kKeys.
  ///
  /// Waves of tiles go to the CTAs in alternating order, which evens out a falling cost. With a
  /// `work_counter`, which starts at 0, the tiles after two waves go to whichever CTA asks first.
  template <int kKeys>
  __device__ __forceinline__ void schedule(const Params& p, const Rows& q, int q_bytes,
                                           unsigned* work_counter) {
    PrefillOrder<kSm90Rows> order;
#pragma unroll 1
    for (unsigned wave = 0;; ++wave) {
      storage_.work.empty[work_.index()].wait(work_.phase() ^ 1);
      unsigned number =
          wave * gridDim.x + (wave % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
      if (work_counter != nullptr && wave >= 2) {
        number =
            gpu::warp_uniform(gpu::lane_id() == 0 ? 2 * gridDim.x + atomicAdd(work_counter, 1) : 0);
      }
      const WorkTile work = order.find(p, number);
      if (gpu::lane_id() == 0) {
        slot(work_.index()) = work ? with_keys<kKeys>(p, work) : ScheduledTile{};
        storage_.work.full[work_.index()].arrive();
      }
      __syncwarp();
      if (!work) break;
      prefetch_queries(p, work, q, q_bytes);
      work_.next(kWorkSlots);
    }
    if (blockIdx.x == gridDim.x - 1) p.report_faults(gpu::lane_id(), gpu::kWarpSize);
  }

  // For the loaders and the consumers.

  /// Waits for the next work tile, which stays in place until release().
  __device__ __forceinline__ const ScheduledTile& next_work() {
    storage_.work.full[work_.index()].wait(work_.phase());
    const ScheduledTile& work = slot(work_.index());
    work_.next(kWorkSlots);
    return work;
  }

  __device__ __forceinline__ void release(const ScheduledTile& work) {
    storage_.work.empty[&work - &slot(0)].arrive();
  }

  __device__ unsigned stage_address(unsigned stage) const { return kv_.stage_address(stage); }

  // For the loaders.

  /// Runs until there is no more work. It calls `load(work, key, is_v)` for the K and V tiles that
  /// are this loader's. That must call acquire_stage(), and then make the stage's one arrival.
  template <int kKeys, class Load>
  __device__ __forceinline__ void load_tiles(const Params& p, const Rows& q, int q_bytes,
                                             unsigned loader, Load load) {
    // The loader that has no queries to gather takes the first tile.
    int tile = (loader + 1) % kLoaderWarps;
    kv_state_.advance(tile, Smem::kStages);
#pragma unroll 1
    for (const ScheduledTile* work = &next_work(); *work; work = &next_work()) {
      if (loader < 2) gather_queries(p, *work, q, q_bytes, loader);
      const KeyTiles keys = work->keys;
      const int tiles = 2 * ((keys.top - keys.bottom) / kKeys + 1);
#pragma unroll 1
      for (; tile < tiles; tile += kLoaderWarps, kv_state_.advance(kLoaderWarps, Smem::kStages)) {
        load(*work, keys.top - tile / 2 * kKeys, tile % 2 == 1);
      }
      tile -= tiles;
      release(*work);
    }
    gpu::cp_async_wait_all();
  }

  /// Waits until the current stage is empty, and returns its address.
  __device__ __forceinline__ unsigned acquire_stage() {
    // A loader sees only every third tile. In a shorter ring it could miss a whole phase.
    static_assert(Smem::kStages > kLoaderWarps);
    kv_.producer_acquire(kv_state_);
    return stage_address(kv_state_.index());
  }

  __device__ gpu::Mbarrier& stage_barrier() { return kv_.full_barrier(kv_state_); }

  /// Makes the arrival for what the warp's lanes wrote to smem, which a WGMMA will read.
  __device__ __forceinline__ void commit_writes() {
    gpu::tma_store_fence();
    __syncwarp();
    stage_barrier().arrive_as_warp();
  }

  // For the consumers.

  /// Waits for a warpgroup's queries of the next work tile, and returns their address.
  __device__ __forceinline__ unsigned next_queries(unsigned warpgroup) {
    storage_.q.full[warpgroup].wait(q_phase_);
    q_phase_ ^= 1;
    return q_tiles_ + warpgroup * QTile::kBytes;
  }

  __device__ __forceinline__ void release_queries(unsigned warpgroup) {
    storage_.q.empty[warpgroup].arrive();
  }

  /// Waits until the current stage is full, moves past it, and returns its index.
  __device__ __forceinline__ unsigned next_full_stage() {
    kv_.consumer_wait(kv_state_);
    const unsigned stage = kv_state_.index();
    kv_state_.next(Smem::kStages);
    return stage;
  }

  __device__ __forceinline__ StagePair next_full_pair() {
    const gpu::PipelineState v = kv_state_;
    kv_state_.next(Smem::kStages);
    const gpu::PipelineState k = kv_state_;
    kv_state_.next(Smem::kStages);
    gpu::Mbarrier::wait_both(kv_.full_barrier(v), v.phase(), kv_.full_barrier(k), k.phase());
    return {v.index(), k.index()};
  }

  __device__ __forceinline__ void release_stage(unsigned stage) {
    kv_.consumer_warp_release(stage);
  }

 private:
  __device__ ScheduledTile& slot(unsigned index) const {
    return reinterpret_cast<ScheduledTile*>(storage_.tiles)[index];
  }

  template <int kKeys>
  __device__ __forceinline__ static ScheduledTile with_keys(const Params& p, const WorkTile& work) {
    const auto [begin, end] = work.seen_by_any(p, kSm90Rows);
    return {work,
            {max(end - 1, begin) / kKeys * kKeys, begin / kKeys * kKeys,
             work.seen_by_all(p, kSm90Rows)},
            p.score_scale(work.kv_head)};
  }

  /// The queries wait in L2 until the consumers have released the previous ones.
  __device__ __forceinline__ static void prefetch_queries(const Params& p, const WorkTile& work,
                                                          const Rows& q, int bytes) {
#pragma unroll 1
    for (int row = gpu::lane_id(); row < kSm90Rows && work.has_row(p, row); row += gpu::kWarpSize) {
      const std::byte* address = work.address(p, q, row);
#pragma unroll
      for (int line = 0; line < QTile::kPacks * gpu::kPackBytes; line += 128) {
        if (line < bytes) gpu::prefetch_l2(address + line);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void gather_queries(const Params& p, const WorkTile& work,
                                                 const Rows& q, int bytes, unsigned warpgroup) {
    const auto address = [&](int row) {
      return work.address(p, q, warpgroup * gpu::kWgmmaRows + row + gpu::lane_id());
    };
    const std::byte *first = address(0), *second = address(gpu::kWarpSize);
    q_phase_ ^= 1;
    storage_.q.empty[warpgroup].wait(q_phase_);
#pragma unroll 1
    for (int row = 0; row < gpu::kWgmmaRows; row += gpu::kWarpSize) {
      gather_rows<QTile, gpu::kWarpSize>(
          q_tiles_ + warpgroup * QTile::kBytes + row * QTile::kBoxRowBytes,
          row == 0 ? first : second, bytes);
    }
    storage_.q.full[warpgroup].arrive_after_cp_async();
  }

  Storage& storage_;
  unsigned q_tiles_;
  gpu::Pipeline<Smem::kStages, Smem::kStageBytes> kv_;
  gpu::PipelineState work_, kv_state_;
  unsigned q_phase_ = 0;
};

/// A consumer warpgroup's queries, as the A operand of S = Q @ K^T with elements of type T. If
/// kInRegisters they are copied there, which saves energy and frees their smem for the next tile's.
template <class T, class Smem, bool kInRegisters>
class QueryOperand {
  using Tile = typename Smem::QTile;
  static constexpr int kSteps = Tile::kPacks / 2;

 public:
  /// Takes the queries of the next work tile. The WGMMAs that read the old ones must have finished.
  __device__ __forceinline__ void load(Sm90Pipelines<Smem>& pipelines, unsigned warp) {
    address_ = pipelines.next_queries(warp / 4);
    if constexpr (kInRegisters) {
      const unsigned lane = gpu::lane_id();
      const unsigned mine =
          address_ + Tile::offset(warp % 4 * gpu::kMmaRows + lane % 16, lane / 16);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) fragment_[i] = gpu::ldmatrix_x4(Tile::moved(mine, 0, 2 * i));
      pipelines.release_queries(warp / 4);
    } else {
      gpu::tma_store_fence();
    }
  }

  /// Call this when the work tile's last product has finished.
  __device__ __forceinline__ void finish(Sm90Pipelines<Smem>& pipelines, unsigned warp) const {
    if constexpr (!kInRegisters) pipelines.release_queries(warp / 4);
  }

  /// Starts the product with a tile of kKeys keys at address `keys`.
  template <int kKeys>
  __device__ __forceinline__ void multiply(gpu::Accumulator<T>* acc, unsigned keys) const {
    using KTile = SwizzledTile<kKeys, Tile::kPacks * gpu::kPackBytes>;
    const auto descriptor = [](unsigned address) {
      return gpu::SmemDescriptor::at<Tile::kBoxRowBytes>(address);
    };
    gpu::SmemDescriptor q = descriptor(address_), k = descriptor(keys);
    // The compiler would otherwise keep a register for each of Q's descriptors.
    if constexpr (!kInRegisters) gpu::fence_operand(q, k);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const auto b = k + KTile::offset(0, 2 * i);
      if constexpr (kInRegisters) {
        gpu::wgmma<T, kKeys>(acc, fragment_[i], b, i > 0);
      } else {
        gpu::wgmma<T, kKeys>(acc, q + Tile::offset(0, 2 * i), b, i > 0);
      }
    }
  }

 private:
  unsigned address_;
  gpu::OperandFragment<kInRegisters ? kSteps : 1> fragment_;
};

/// The grid of a prefill kernel, and its work counter, which is null if it needs none.
struct PrefillGrid {
  unsigned ctas;
  unsigned* work_counter;
};

/// Chooses the grid, and launches a kernel that zeroes the counter if the grid needs it.
PrefillGrid prepare_prefill_grid(const Params& p, unsigned* work_counter, const gpu::Queue& queue);

}  // namespace spotweld::fmha
