// select_tokens on the GPU: a block or a cluster to a token, and to each warp a run of its pools.
//
// The sampler's radix search finds a floor that keeps the k best, and any that tie with the last.
// Then each warp counts what it keeps, learns how much the warps before it do, and writes its share
// in order. The time goes by the instructions that an SM issues, so its warps are few,
// and scores become ordered keys once, and stay in registers if they fit.
#include "dsa/top_k/select_params.hpp"
#include "gpu/floats.cuh"
#include "gpu/radix_select.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kMaxThreads = 512;
constexpr int kBatch = 4;
constexpr int kHeldBatches = 16;
constexpr int kMaxListed = 2048;
static_assert(kWarpSize * kWarpSize * kHeldBatches * kBatch <= 1 << 16);
static_assert(kShortRowPools == kBatch * kThreads);
constexpr std::uint32_t kNoKey = 0;  ///< Below that of -inf.

__device__ std::uint32_t key_of(float score) { return ordered_key(Candidates::ranked(score)); }

/// A token has at most 32 warps.
__device__ unsigned warp_in_cluster() { return blockIdx.y * warps_in_block() + warp_id(); }

/// A lane has every 32nd pool of its warp's run, in batches.
class Run {
 public:
  __device__ explicit Run(const Candidates& row)
      : row_(row),
        batches_(ceil_div(row.pools, kBatch * blockDim.x * gridDim.y)),
        first_(warp_in_cluster() * batches_ * kBatch * kWarpSize + lane_id()) {}

  __device__ int batches() const { return batches_; }

  /// The whole warp calls `visit(pool, key)`, in the order of the pools.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll 1
    for (int batch = 0; batch < batches_; ++batch) {
      float scores[kBatch];
      fetch(batch, scores);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(pool_at(batch, i), key_at(batch, i, scores[i]));
    }
  }

 protected:
  __device__ std::uint32_t pool_at(int batch, int i) const {
    return first_ + (batch * kBatch + i) * kWarpSize;
  }

  __device__ __forceinline__ void fetch(int batch, float (&scores)[kBatch]) const {
    const float* first = row_.scores.as<float>() + first_ * row_.scores.step;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const std::int64_t offset = (batch * kBatch + i) * kWarpSize * row_.scores.step;
      scores[i] = pool_at(batch, i) < row_.pools ? first[offset] : 0;
    }
  }

  __device__ std::uint32_t key_at(int batch, int i, float score) const {
    return pool_at(batch, i) < row_.pools ? key_of(score) : kNoKey;
  }

 private:
  const Candidates& row_;
  int batches_;
  std::uint32_t first_;
};

/// Of up to kHeldBatches. All its loads are under way before the first is used.
class HeldRun : Run {
 public:
  __device__ __forceinline__ explicit HeldRun(const Candidates& row) : Run(row) {
    float scores[kHeldBatches][kBatch];
    for_each_batch([&](int batch) { fetch(batch, scores[batch]); });
    for_each_batch([&](int batch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) keys_[batch][i] = key_at(batch, i, scores[batch][i]);
    });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_each_batch([&](int batch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(pool_at(batch, i), keys_[batch][i]);
    });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_batch(Visit visit) const {
#pragma unroll
    for (int batch = 0; batch < kHeldBatches; ++batch) {
      if (batch >= batches()) break;
      visit(batch);
    }
  }

  std::uint32_t keys_[kHeldBatches][kBatch];
};

/// The only batch of a short row. Its loads need not wait for the token's position.
class ShortRun {
 public:
  /// Comes before pdl_wait().
  __device__ __forceinline__ explicit ShortRun(const Row& scores) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      places_[i] = static_cast<float*>(computed_now(scores.as<float>() + pool_at(i) * scores.step));
    }
  }

  /// Those past the token's pools are read too, and end_at() drops them.
  __device__ __forceinline__ void fetch(std::uint32_t columns) {
    scores_ = scores_.from([&](int i) { return pool_at(i) < columns ? __ldcg(places_[i]) : 0; });
  }

  __device__ __forceinline__ void end_at(std::uint32_t pools) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) keys_[i] = pool_at(i) < pools ? key_of(scores_[i]) : kNoKey;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) visit(pool_at(i), keys_[i]);
  }

 private:
  __device__ static std::uint32_t pool_at(int i) {
    return (warp_id() * kBatch + i) * kWarpSize + lane_id();
  }

  const float* places_[kBatch];
  Floats<kBatch> scores_;
  std::uint32_t keys_[kBatch];
};

/// The whole cluster calls this with a value for each warp. Lane `i` gets warp i's, or else
/// `other`. There must be a barrier between two calls.
__device__ __forceinline__ uint2 by_warp(uint2 value, uint2 other) {
  __shared__ uint2 slots[kMaxThreads / kWarpSize];
  if (lane_id() == 0) slots[warp_id()] = value;
  cluster_sync();
  if (gridDim.y == 1) return lane_id() < warps_in_block() ? slots[lane_id()] : other;
  const unsigned block = lane_id() / warps_in_block();
  return block < gridDim.y ? map_shared_rank(slots[lane_id() % warps_in_block()], block) : other;
}

/// Its guess is the least of the threads' maxima, which few scores but usually k or more are above.
template <class Keys>
__device__ __forceinline__ KthSearch start_search(const Keys& run, std::uint32_t k) {
  std::uint32_t best = kNoKey;
  run.for_each([&](std::uint32_t, std::uint32_t key) { best = max(best, key); });
  const auto extremes = [](uint2 keys) {
    return uint2{__reduce_min_sync(kFullMask, keys.x), __reduce_max_sync(kFullMask, keys.y)};
  };
  const uint2 none{~0U, kNoKey};
  const auto [least, peak] =
      extremes(by_warp(extremes(best == kNoKey ? none : uint2{best, best}), none));
  return {k, DType::kFloat32, -kInfinity, from_ordered_key(least), from_ordered_key(peak)};
}

struct Ranks {
  std::uint32_t begin, end;
};

/// Calls `put(rank, pool)` for the best k of more pools. Returns those that were the warp's.
template <class Keys, class Put>
__device__ __forceinline__ Ranks choose_best(const Keys& run, std::uint32_t k, Put put) {
  const std::uint32_t floor =
      ordered_key(finish_search(start_search(run, k), [&](float, auto count) {
        run.for_each([&](std::uint32_t, std::uint32_t key) { count(key); });
      }));

  uint2 mine = {};  // Those above the floor, and those at it.
  run.for_each(
      [&](std::uint32_t, std::uint32_t key) { mine.x += key > floor, mine.y += key == floor; });
  const uint2 counts = by_warp({warp_sum(mine.x), warp_sum(mine.y)}, {});
  const bool is_before = lane_id() < warp_in_cluster();
  const std::uint32_t ties = k - warp_sum(counts.x);
  const std::uint32_t ties_before = min(warp_sum(is_before ? counts.y : 0), ties);
  const std::uint32_t first_rank = warp_sum(is_before ? counts.x : 0) + ties_before;
  std::uint32_t rank = first_rank;
  int ties_left = min(ties - ties_before, warp_sum(mine.y));

  const unsigned earlier_lanes = (1U << lane_id()) - 1;
  run.for_each([&](std::uint32_t pool, std::uint32_t key) {
    bool is_kept = key > floor;
    if (ties_left > 0) {
      const unsigned tied = __ballot_sync(kFullMask, key == floor);
      is_kept |= key == floor && __popc(tied & earlier_lanes) < ties_left;
      ties_left -= __popc(tied);
    }
    const unsigned kept = __ballot_sync(kFullMask, is_kept);
    if (is_kept) put(rank + __popc(kept & earlier_lanes), pool);
    rank += __popc(kept);
  });
  return {first_rank, rank};
}

/// For keys in registers, and a k of at most kMaxListed. Only some lanes keep a pool at a time, so
/// a warp gathers its own and then writes whole lines.
template <class Keys>
__device__ __forceinline__ void put_best(const SelectParams& p, const Candidates& row,
                                         const Keys& run) {
  __shared__ std::uint16_t memory[kMaxListed];
  auto& list = pinned_shared(memory);
  const auto [begin, end] = choose_best(run, p.k, [&](auto rank, auto pool) { list[rank] = pool; });
  __syncwarp();
  constexpr int kInFlight = 5;
  const std::uint32_t limit = end * row.pool_size;
#pragma unroll 1
  for (std::uint32_t first = begin * row.pool_size + lane_id(); first < limit;
       first += kInFlight * kWarpSize) {
    std::uint32_t positions[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto [rank, member] = p.pool_size(min(first + i * kWarpSize, limit - 1));
      positions[i] = list[rank] * row.pool_size + member;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize < limit) row.put(first + i * kWarpSize, positions[i]);
    }
  }
}

/// Writes the places that need no search. Those are all of them, unless this returns true.
__device__ __forceinline__ bool put_the_certain(const SelectParams& p, const Candidates& row) {
  const std::uint32_t chosen = min(row.pools, p.k), listed = chosen * row.pool_size;
  const bool takes_all = row.pools == chosen;
#pragma unroll 1
  for (std::uint32_t place = (takes_all ? 0 : listed) + blockIdx.y * blockDim.x + threadIdx.x;
       place < p.width; place += gridDim.y * blockDim.x) {
    row.put(place, place < listed ? place : row.after(chosen, place));
  }
  if (row.pools == 0 && threadIdx.x == 0) p.faults.report(p.fault_of(blockIdx.x));
  return !takes_all;
}

/// Its time is the latency of each instruction in turn, so it has as few as it can.
__global__ void __launch_bounds__(kThreads)
    select_short_kernel(const __grid_constant__ SelectParams p) {
  __builtin_assume(blockDim.x == kThreads && gridDim.y == 1 && blockIdx.y == 0);
  ShortRun run(p.scores[blockIdx.x]);
  pdl_launch_dependents();
  pdl_wait();
  run.fetch(p.columns);
  const Candidates row = p[blockIdx.x];
  if (!put_the_certain(p, row)) return;
  run.end_at(row.pools);
  put_best(p, row, run);
}

__global__ void __launch_bounds__(kMaxThreads)
    select_kernel(const __grid_constant__ SelectParams p) {
  pdl_launch_dependents();
  pdl_wait();
  const Candidates row = p[blockIdx.x];
  if (!put_the_certain(p, row)) return;

  if (Run(row).batches() > kHeldBatches || p.k > kMaxListed) {
    choose_best(Run(row), p.k, [&](auto rank, auto pool) { row.put_pool(rank, pool); });
  } else {
    put_best(p, row, HeldRun(row));
  }
  if (gridDim.y > 1) cluster_sync();  // The others may still be reading this block's counts.
}

}  // namespace

void select_tokens_cuda(const SelectParams& p, const Queue& queue) {
  constexpr int kClusterBlocks = 4;
  const std::int64_t pools = p.columns;
  if (pools <= kShortRowPools) {
    return launch(select_short_kernel, {.grid = dim3(p.tokens), .block = kThreads}, queue, p);
  }
  const bool has_room =
      queue.cluster_blocks() >= kClusterBlocks && p.tokens * kClusterBlocks <= queue.sm_count();
  const int blocks = pools > 4096 && has_room ? kClusterBlocks : 1;
  const int threads = pools > 8192 && blocks == 1 ? kMaxThreads : kThreads;
  launch(select_kernel, {.grid = dim3(p.tokens, blocks), .block = dim3(threads)}, queue, p);
}

}  // namespace spotweld::dsa
