// select_tokens on the GPU: an exact top-k by radix select, with no sort.
//
// One CTA, or a cluster of four, handles a token, and each warp owns a contiguous range of its
// pools. Scores are converted to radix keys, which are integers that order as the floats do.
//
//   1. The radix select of gpu/radix_select.cuh finds a threshold that keeps the k best keys, and
//   any
//      that tie with the k-th.
//   2. Each warp counts its keys above the threshold and at it. A prefix sum over the warps gives
//   it
//      its first output rank and its share of the ties, which go to the earliest pools.
//   3. Each warp compacts its selected pools into the output, in order.
//
// The kernel is bound by instruction issue. So it uses few warps, and keeps the keys in registers
// if there are at most 64 for each thread. Rows of up to 1024 pools have a shorter kernel.
#include "dsa/top_k/select_params.hpp"
#include "gpu/floats.cuh"
#include "gpu/radix_select.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kThreads = 256, kMaxThreads = 512;
constexpr int kBatch = 4;  ///< The loads that a thread issues together.
constexpr int kRegisterBatches = 16;
constexpr int kMaxStagedPools = 2048;  ///< The largest k that is staged in shared memory.
// Pools whose keys fit in registers must have 16-bit numbers, as store_top_k() stages them.
static_assert(kWarpSize * kWarpSize * kRegisterBatches * kBatch <= 1 << 16);
static_assert(kShortRowPools == kBatch * kThreads);
constexpr std::uint32_t kNoKey = 0;  ///< Less than the key of -inf.

__device__ std::uint32_t key_of(float score) { return ordered_key(TopKRow::nan_to_inf(score)); }

/// A token has at most 32 warps, so one lane can stand for each of them.
__device__ unsigned warp_in_cluster() { return blockIdx.y * warps_in_cta() + warp_id(); }

/// A thread's keys, reloaded from global memory on every pass. A lane has every 32nd pool of its
/// warp's range.
class StreamedKeys {
 public:
  __device__ explicit StreamedKeys(const TopKRow& row)
      : row_(row),
        batches_(ceil_div(row.pools, kBatch * blockDim.x * gridDim.y)),
        first_(warp_in_cluster() * batches_ * kBatch * kWarpSize + lane_id()) {}

  __device__ int batches() const { return batches_; }

  /// Calls `visit(pool, key)` in pool order. All lanes make the same number of calls, with kNoKey
  /// past the last pool, so `visit` may use warp intrinsics.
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
  const TopKRow& row_;
  int batches_;
  std::uint32_t first_;
};

/// A thread's keys, loaded once and kept in registers. There are at most kRegisterBatches batches,
/// and all their loads are issued before the first is used.
class RegisterKeys : StreamedKeys {
 public:
  __device__ __forceinline__ explicit RegisterKeys(const TopKRow& row) : StreamedKeys(row) {
    float scores[kRegisterBatches][kBatch];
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
    for (int batch = 0; batch < kRegisterBatches; ++batch) {
      if (batch >= batches()) break;
      visit(batch);
    }
  }

  std::uint32_t keys_[kRegisterBatches][kBatch];
};

/// A thread's keys in a row of at most kShortRowPools, which is a single batch. Their addresses do
/// not depend on the token's position, so the scores and the position load in parallel.
class ShortRowKeys {
 public:
  /// Computes the addresses, which the kernel does before pdl_wait().
  __device__ __forceinline__ explicit ShortRowKeys(const Row& scores) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      addresses_[i] =
          static_cast<float*>(materialize(scores.as<float>() + pool_at(i) * scores.step));
    }
  }

  /// Loads all columns, even those past the token's pools, which mask_from() then drops.
  __device__ __forceinline__ void fetch(std::uint32_t columns) {
    scores_ = scores_.from([&](int i) { return pool_at(i) < columns ? __ldcg(addresses_[i]) : 0; });
  }

  __device__ __forceinline__ void mask_from(std::uint32_t pools) {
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

  const float* addresses_[kBatch];
  Floats<kBatch> scores_;
  std::uint32_t keys_[kBatch];
};

/// Gathers one value from each warp of the cluster. Lane i gets warp i's value, or `identity` if
/// there is no such warp. All threads must call this, with a barrier between two calls.
__device__ __forceinline__ uint2 all_gather_warps(uint2 value, uint2 identity) {
  __shared__ uint2 slots[kMaxThreads / kWarpSize];
  if (lane_id() == 0) slots[warp_id()] = value;
  cluster_sync();
  if (gridDim.y == 1) return lane_id() < warps_in_cta() ? slots[lane_id()] : identity;
  const unsigned cta = lane_id() / warps_in_cta();
  return cta < gridDim.y ? map_shared_rank(slots[lane_id() % warps_in_cta()], cta) : identity;
}

/// Sets up the radix select. Its first guess at the threshold is the least of the threads' maxima:
/// few keys are above that, but usually at least k.
template <class Keys>
__device__ __forceinline__ RadixSelect start_search(const Keys& keys, std::uint32_t k) {
  std::uint32_t thread_max = kNoKey;
  keys.for_each([&](std::uint32_t, std::uint32_t key) { thread_max = max(thread_max, key); });
  const auto extremes = [](uint2 range) {
    return uint2{__reduce_min_sync(kFullMask, range.x), __reduce_max_sync(kFullMask, range.y)};
  };
  const uint2 none{~0U, kNoKey};
  const auto [guess, row_max] = extremes(all_gather_warps(
      extremes(thread_max == kNoKey ? none : uint2{thread_max, thread_max}), none));
  return {k, DType::kFloat32, -kInfinity, from_ordered_key(guess), from_ordered_key(row_max)};
}

struct RankRange {
  std::uint32_t begin, end;
};

/// Calls `store(rank, pool)` for the k best pools of a row that has more than k. Ranks follow the
/// order of the pools, and not that of the scores. Returns the ranks that this warp stored.
template <class Keys, class Store>
__device__ __forceinline__ RankRange select_top_k(const Keys& keys, std::uint32_t k, Store store) {
  const std::uint32_t threshold =
      ordered_key(cluster_radix_select(start_search(keys, k), [&](float, auto count) {
        keys.for_each([&](std::uint32_t, std::uint32_t key) { count(key); });
      }));

  uint2 lane_counts = {};  // x counts the keys above the threshold, and y those at it.
  keys.for_each([&](std::uint32_t, std::uint32_t key) {
    lane_counts.x += key > threshold, lane_counts.y += key == threshold;
  });
  const uint2 counts = all_gather_warps({warp_sum(lane_counts.x), warp_sum(lane_counts.y)}, {});
  const bool is_before = lane_id() < warp_in_cluster();
  const std::uint32_t ties = k - warp_sum(counts.x);
  const std::uint32_t ties_before = min(warp_sum(is_before ? counts.y : 0), ties);
  const std::uint32_t first_rank = warp_sum(is_before ? counts.x : 0) + ties_before;
  std::uint32_t rank = first_rank;
  int ties_left = min(ties - ties_before, warp_sum(lane_counts.y));

  const unsigned earlier_lanes = (1U << lane_id()) - 1;
  keys.for_each([&](std::uint32_t pool, std::uint32_t key) {
    bool is_kept = key > threshold;
    if (ties_left > 0) {
      const unsigned tied = __ballot_sync(kFullMask, key == threshold);
      is_kept |= key == threshold && __popc(tied & earlier_lanes) < ties_left;
      ties_left -= __popc(tied);
    }
    const unsigned kept = __ballot_sync(kFullMask, is_kept);
    if (is_kept) store(rank + __popc(kept & earlier_lanes), pool);
    rank += __popc(kept);
  });
  return {first_rank, rank};
}

/// Selects and writes the top-k, for keys in registers and k up to kMaxStagedPools. Only a few
/// lanes select a pool at a time, so each warp stages its pools in shared memory, and then writes
/// their positions with coalesced stores.
template <class Keys>
__device__ __forceinline__ void store_top_k(const SelectParams& p, const TopKRow& row,
                                            const Keys& keys) {
  __shared__ std::uint16_t smem[kMaxStagedPools];
  auto& staged = warp_uniform_smem(smem);
  const auto [begin, end] =
      select_top_k(keys, p.k, [&](auto rank, auto pool) { staged[rank] = pool; });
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
      positions[i] = staged[rank] * row.pool_size + member;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize < limit) row.store(first + i * kWarpSize, positions[i]);
    }
  }
}

/// Writes the columns that do not depend on the scores: the tail, the padding and, if the token
/// sees at most k pools, all of those. Returns true if the top-k is still to be selected.
__device__ __forceinline__ bool store_without_search(const SelectParams& p, const TopKRow& row) {
  const std::uint32_t selected = min(row.pools, p.k), pool_columns = selected * row.pool_size;
  const bool selects_all = row.pools == selected;
#pragma unroll 1
  for (std::uint32_t column =
           (selects_all ? 0 : pool_columns) + blockIdx.y * blockDim.x + threadIdx.x;
       column < p.width; column += gridDim.y * blockDim.x) {
    row.store(column, column < pool_columns ? column : row.tail_or_padding(selected, column));
  }
  if (row.pools == 0 && threadIdx.x == 0) p.faults.report(p.fault_of(blockIdx.x));
  return !selects_all;
}

/// The kernel for rows of at most kShortRowPools. Its time is the latency of one chain of dependent
/// instructions, so it leaves out the general kernel's clusters and its loops over batches.
__global__ void __launch_bounds__(kThreads)
    select_short_kernel(const __grid_constant__ SelectParams p) {
  __builtin_assume(blockDim.x == kThreads && gridDim.y == 1 && blockIdx.y == 0);
  ShortRowKeys keys(p.scores[blockIdx.x]);
  pdl_launch_dependents();
  pdl_wait();
  keys.fetch(p.columns);
  const TopKRow row = p[blockIdx.x];
  if (!store_without_search(p, row)) return;
  keys.mask_from(row.pools);
  store_top_k(p, row, keys);
}

__global__ void __launch_bounds__(kMaxThreads)
    select_kernel(const __grid_constant__ SelectParams p) {
  pdl_launch_dependents();
  pdl_wait();
  const TopKRow row = p[blockIdx.x];
  if (!store_without_search(p, row)) return;

  if (StreamedKeys(row).batches() > kRegisterBatches || p.k > kMaxStagedPools) {
    select_top_k(StreamedKeys(row), p.k, [&](auto rank, auto pool) { row.store_pool(rank, pool); });
  } else {
    store_top_k(p, row, RegisterKeys(row));
  }
  // A CTA must not exit while the rest of its cluster may still read its shared memory.
  if (gridDim.y > 1) cluster_sync();
}

}  // namespace

void select_tokens_cuda(const SelectParams& p, const Queue& queue) {
  constexpr int kClusterCtas = 4;
  const std::int64_t pools = p.columns;
  if (pools <= kShortRowPools) {
    return launch(select_short_kernel, {.grid = dim3(p.tokens), .block = kThreads}, queue, p);
  }
  const bool fits_one_wave =
      queue.max_cluster_size() >= kClusterCtas && p.tokens * kClusterCtas <= queue.sm_count();
  const int ctas = pools > 4096 && fits_one_wave ? kClusterCtas : 1;
  const int threads = pools > 8192 && ctas == 1 ? kMaxThreads : kThreads;
  launch(select_kernel, {.grid = dim3(p.tokens, ctas), .block = dim3(threads)}, queue, p);
}

}  // namespace spotweld::dsa
