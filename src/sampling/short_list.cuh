// Top-k for a small k, which needs no histogram and only one pass over the row.
//
// The row's threads form 256 groups. At least k tokens reach the k-th largest of the groups'
// maxima, and in most rows few more do. Those go to the first block, which ranks every pair of
// them, and one of its warps draws.
#pragma once

#include <cstdint>

#include "gpu/sm90/cluster_scan.cuh"
#include "sampling/row_tokens.cuh"

namespace spotweld::gpu {

/// Of the groups and of the list alike: a warp holds either in its registers.
inline constexpr unsigned kListSize = 256;
inline constexpr int kListEach = kListSize / kWarpSize;

__device__ __forceinline__ float warp_largest(float value) {
  return from_ordered_key(__reduce_max_sync(kFullMask, ordered_key(value)));
}

/// Every warp of a cluster has all of them. Make this before cluster_arrive_after_init().
class GroupMaxima {
 public:
  static constexpr int kMaxThreads = kListSize * kWarpSize;  ///< Of a cluster.

  __device__ __forceinline__ GroupMaxima() {
    if (threadIdx.x != 0) return;
    shared().mailbox.init();
    shared().mailbox.expect(kListSize);
  }

  /// Takes this thread's maximum.
  template <int kThreads>
  __device__ __forceinline__ void send(float largest) const {
    // A group is at most a warp, and has a lane to write to each block. All sizes are powers of
    // two.
    const unsigned lanes = kThreads / kListSize * gridDim.y;
    largest = lanes == kWarpSize
                  ? warp_largest(largest)
                  : lane_reduce(largest, lanes, [](float a, float b) { return max_or_nan(a, b); });
    const unsigned group = (blockIdx.y * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
    cluster_wait();
    if (const unsigned block = threadIdx.x & (lanes - 1); block < gridDim.y) {
      shared().mailbox.send(block, group, largest);
    }
  }

  __device__ __forceinline__ void receive() {
    all_ = shared().mailbox.receive();
    mine_ = mine_.from([&](int i) { return all_[i / 4 * 4 * kWarpSize + lane_id() * 4 + i % 4]; });
  }

  /// NaN if any is. On a GPU, the NaN that arithmetic gives has the highest key.
  __device__ __forceinline__ float peak() const { return warp_largest(mine_.largest()); }

  /// Of those above -inf.
  __device__ __forceinline__ float least() const {
    return -warp_largest(mine_.map([](float x) { return x == -kInfinity ? x : -x; }).largest());
  }

  /// The whole block, once: the best of 32 of the maxima that `k` of them reach, or else -inf.
  __device__ __forceinline__ float bound_for(unsigned k) const {
    if (warp_id() < kWarps) {
      const auto tried = Floats<kWarpSize / kWarps>::from([&](int i) {
        const float bound = all_[(i * kWarps + warp_id()) * kListEach];
        const std::uint32_t reach = where_at_least(mine_, bound, mine_.all(1)).sum();
        return warp_sum(reach) >= k ? bound : -kInfinity;
      });
      if (lane_id() == 0) shared().bounds.data[warp_id()] = tried.largest();
    }
    __syncthreads();
    return shared().bounds.largest();
  }

 private:
  static constexpr int kWarps = 8;  ///< That every block has.

  struct Shared {
    Mailbox<float, kListSize> mailbox;
    alignas(16) Floats<kWarps> bounds;
  };

  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  const float* all_ = nullptr;
  Floats<kListEach> mine_;
};

/// Make this before cluster_arrive_after_init(), and synchronize the block before gather().
class ShortList {
 public:
  /// From a larger k, the bound would mostly let too many through.
  static constexpr unsigned kMaxK = 128;

  __device__ __forceinline__ ShortList() {
    if (threadIdx.x != 0) return;
    shared().gathered.init();
    shared().count = 0;
  }

  /// The whole cluster sends the first block the row's tokens from `bound` up, if they fit.
  template <class Row>
  __device__ __forceinline__ bool gather(const Row& row, float bound, ClusterScan& tally) {
    Shared& memory = shared();
    row.for_each_of_few(bound, [&](const Token& token) {
      if (const unsigned place = atomicInc(&memory.count, ~0U); place < kListSize) {
        memory.own[place] = token;
      }
    });
    __syncthreads();
    const unsigned own = memory.count;
    const auto by_block = static_cast<std::uint32_t>(tally.by_block(own));
    count_ = warp_sum(by_block);
    if (count_ > kListSize) return false;

    const unsigned start = warp_sum(lane_id() < blockIdx.y ? by_block : 0);
    if (threadIdx.x < own) memory.gathered.send(0, start + threadIdx.x, memory.own[threadIdx.x]);
    return true;
  }

  /// The first block puts them in order, with -inf for those that have `k` above them.
  template <int kThreads>
  __device__ __forceinline__ auto keep_top(unsigned k, const MassScale& scale) const {
    constexpr unsigned kLanes = 4;  // For each token.
    Shared& memory = shared();
    if (threadIdx.x == 0) memory.gathered.expect(count_);
    if (threadIdx.x >= count_ && threadIdx.x < kListSize) {
      memory.gathered[threadIdx.x] = {-kInfinity, 1U << 30};
    }
    __syncthreads();  // `own` has been sent, and is free for the result.
    const Token* tokens = memory.gathered.receive();
#pragma unroll 1
    for (unsigned first = warp_id() * kWarpSize / kLanes; first < count_;
         first += kThreads / kLanes) {
      const Token mine = tokens[first + lane_id() / kLanes];
      std::uint32_t larger = 0, earlier = 0;
#pragma unroll 1
      for (unsigned start = 0; start < count_; start += kWarpSize) {
        const Token* others = tokens + start + lane_id() % kLanes * (kWarpSize / kLanes);
        // A difference's sign bit is cheaper to add than a comparison.
#pragma unroll
        for (int i = 0; i < kWarpSize / kLanes; ++i) {
          larger += bits_of(mine.value + 0.0F - others[i].value) >> 31;
          earlier += (others[i].column - mine.column) >> 31;
        }
      }
      std::uint32_t ranks = larger << 16 | earlier;
      ranks = lane_reduce(ranks, kLanes, [](auto a, auto b) { return a + b; });
      if (lane_id() % kLanes == 0 && first + lane_id() / kLanes < count_) {
        memory.own[ranks & 0xFFFF] = {ranks >> 16 < k ? mine.value : -kInfinity, mine.column};
      }
    }
    __syncthreads();
    return WarpTokens([&](int i) { return memory.own[i]; }, count_, scale);
  }

 private:
  struct Shared {
    Mailbox<Token, kListSize> gathered;
    alignas(16) Token own[kListSize];
    std::uint32_t count;
  };

  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  unsigned count_ = 0;
};

}  // namespace spotweld::gpu
