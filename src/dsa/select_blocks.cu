// select_tokens on the GPU: a block to a token, and to each warp a run of its pools.
//
// The sampler's radix search finds a floor that keeps the k best, and any that tie with the last.
// Then each warp counts what it keeps, learns how much the warps before it do, and writes its share
// in order. The scores come from memory once, and after that from L1.
#include "dsa/select_params.hpp"
#include "gpu/launch.cuh"
#include "gpu/selection.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kMaxThreads = 1024;

class Run {
 public:
  __device__ explicit Run(const Candidates& row) : row_(row) {
    const std::uint32_t each = ceil_div(row.pools, blockDim.x) * kWarpSize;
    begin_ = this_warp() * each;
    end_ = min(begin_ + each, row.pools);
  }

  /// The whole warp calls `run(pool, score)`, a lane for each pool. Past the last, a score is NaN.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit run) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (std::uint32_t first = begin_; first < end_; first += kInFlight * kWarpSize) {
      const std::uint32_t mine = first + this_lane();
      float scores[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const std::uint32_t pool = mine + i * kWarpSize;
        scores[i] = pool < end_ ? row_.score(pool) : from_bits(kNanBits);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kWarpSize < end_) run(mine + i * kWarpSize, scores[i]);
      }
    }
  }

 private:
  const Candidates& row_;
  std::uint32_t begin_, end_;
};

/// The whole block calls this with a value for each warp. Lane `i` gets warp i's, or else `other`.
template <int kUse>
__device__ __forceinline__ uint2 by_warp(uint2 value, uint2 other) {
  __shared__ uint2 slots[kWarpSize];
  if (this_lane() == 0) slots[this_warp()] = value;
  __syncthreads();
  return this_lane() < warps_in_block() ? slots[this_lane()] : other;
}

/// It starts at the least of the maxima of k groups of threads, which is never above the k-th.
__device__ __forceinline__ KthSearch start_search(const Run& run, std::uint32_t k) {
  float best = -kInfinity;
  run.for_each([&](std::uint32_t, float score) { best = fmaxf(best, score); });
  best = lane_reduce(best, max(blockDim.x / k, 1U), [](float a, float b) { return fmaxf(a, b); });
  const auto extremes = [](uint2 keys) {
    return uint2{__reduce_min_sync(kWholeWarp, keys.x), __reduce_max_sync(kWholeWarp, keys.y)};
  };
  const std::uint32_t key = ordered_key(best);
  const auto [least, peak] = extremes(by_warp<0>(extremes({key, key}), {~0U, 0}));
  return {k, DType::kFloat32, -kInfinity, from_ordered_key(least), from_ordered_key(peak)};
}

/// Of more than k pools.
__device__ __forceinline__ void choose_best(const Candidates& row, std::uint32_t k) {
  const Run run(row);
  const float floor = finish_search(start_search(run, k), [&](float at_least, auto count) {
    run.for_each([&](std::uint32_t, float score) {
      if (score >= at_least) count(score);
    });
  });

  uint2 mine = {};  // Those above the floor, and those at it.
  run.for_each(
      [&](std::uint32_t, float score) { mine.x += score > floor, mine.y += score == floor; });
  const uint2 counts = by_warp<1>({warp_sum(mine.x), warp_sum(mine.y)}, {});
  const std::uint32_t ties = k - warp_sum(counts.x);
  const bool is_before = this_lane() < this_warp();
  std::uint32_t above = warp_sum(is_before ? counts.x : 0);
  std::uint32_t tied = warp_sum(is_before ? counts.y : 0);

  const unsigned earlier_lanes = (1U << this_lane()) - 1;
  run.for_each([&](std::uint32_t pool, float score) {
    const unsigned lanes_above = __ballot_sync(kWholeWarp, score > floor);
    const unsigned lanes_tied = __ballot_sync(kWholeWarp, score == floor);
    const std::uint32_t tied_before = tied + __popc(lanes_tied & earlier_lanes);
    if (score > floor || (score == floor && tied_before < ties)) {
      row.put_pool(above + __popc(lanes_above & earlier_lanes) + min(tied_before, ties), pool);
    }
    above += __popc(lanes_above);
    tied += __popc(lanes_tied);
  });
}

__global__ void __launch_bounds__(kMaxThreads)
    select_kernel(const __grid_constant__ SelectParams p) {
  release_successor();
  wait_for_predecessor();
  const Candidates row = p[blockIdx.x];
  const std::uint32_t chosen = min(row.pools, p.k), listed = chosen * row.pool_size;
  const bool takes_all = row.pools == chosen;
  for (std::uint32_t place = (takes_all ? 0 : listed) + threadIdx.x; place < p.width;
       place += blockDim.x) {
    row.put(place, place < listed ? place : row.after(chosen, place));
  }
  if (!takes_all) choose_best(row, chosen);
}

}  // namespace

void select_tokens_cuda(const SelectParams& p, const Queue& queue) {
  // With many tokens, small blocks hide each other's barriers.
  const int threads = p.tokens > 2 * queue.multiprocessors() ? kMaxThreads / 2 : kMaxThreads;
  launch(select_kernel, {.grid = dim3(p.tokens), .block = dim3(threads)}, queue, p);
}

}  // namespace spotweld::dsa
