// Top-k for k up to 128, with no histogram and only one more pass over the row.
//
// The cluster's threads form 256 groups, and every CTA receives the maximum of each. If k of those
// maxima reach some bound, then at least k tokens do, and in most rows not many more. These
// candidates are sent to CTA 0, which ranks them by comparing all pairs. One of its warps then
// draws.
#pragma once

#include <cstdint>

#include "gpu/sm90/cluster_scan.cuh"
#include "sampling/token_sets.cuh"

namespace spotweld::gpu {

/// Both the number of groups and the capacity of the candidate list. A warp can hold that many
/// values in its registers.
inline constexpr unsigned kListSize = 256;
inline constexpr int kListPerLane = kListSize / kWarpSize;

__device__ __forceinline__ float warp_max(float value) {
  return from_ordered_key(__reduce_max_sync(kFullMask, ordered_key(value)));
}

/// An all-gather of the groups' maxima, after which every warp of the cluster holds all of them.
/// Construct this before cluster_arrive_after_init().
class GroupMaxima {
 public:
  static constexpr int kMaxThreads = kListSize * kWarpSize;  ///< In the whole cluster.

  __device__ __forceinline__ GroupMaxima() {
    if (threadIdx.x != 0) return;
    smem().mailbox.init();
    smem().mailbox.expect(kListSize);
  }

  /// Reduces the threads' maxima within each group, and sends the result to every CTA.
  template <int kThreads>
  __device__ __forceinline__ void send(float value) const {
    // A group is at most a warp, and has at least one lane for each CTA to send to. All these sizes
    // are powers of two.
    const unsigned lanes = kThreads / kListSize * gridDim.y;
    value = lanes == kWarpSize
                ? warp_max(value)
                : lane_reduce(value, lanes, [](float a, float b) { return max_or_nan(a, b); });
    const unsigned group = (blockIdx.y * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
    cluster_wait();
    if (const unsigned cta = threadIdx.x & (lanes - 1); cta < gridDim.y) {
      smem().mailbox.send(cta, group, value);
    }
  }

  __device__ __forceinline__ void receive() {
    smem_maxima_ = smem().mailbox.receive();
    lane_maxima_ = lane_maxima_.from(
        [&](int i) { return smem_maxima_[i / 4 * 4 * kWarpSize + lane_id() * 4 + i % 4]; });
  }

  /// The row max, or NaN if the row has one: the NaN that GPU arithmetic produces has the highest
  /// ordered key.
  __device__ __forceinline__ float row_max() const { return warp_max(lane_maxima_.largest()); }

  /// The smallest of the maxima that are above -inf.
  __device__ __forceinline__ float smallest_max() const {
    return -warp_max(lane_maxima_.map([](float x) { return x == -kInfinity ? x : -x; }).largest());
  }

  /// A lower bound on the k-th largest token. It tries every eighth maximum, and returns the
  /// largest that at least `k` maxima reach, or else -inf. The whole CTA calls this, at most once.
  __device__ __forceinline__ float top_k_bound(unsigned k) const {
    if (warp_id() < kWarps) {
      const auto tried = Floats<kWarpSize / kWarps>::from([&](int i) {
        const float bound = smem_maxima_[(i * kWarps + warp_id()) * kListPerLane];
        const std::uint32_t reaching =
            where_at_least(lane_maxima_, bound, lane_maxima_.all(1)).sum();
        return warp_sum(reaching) >= k ? bound : -kInfinity;
      });
      if (lane_id() == 0) smem().bounds.data[warp_id()] = tried.largest();
    }
    __syncthreads();
    return smem().bounds.largest();
  }

 private:
  static constexpr int kWarps = 8;  ///< The warps that try bounds. Every CTA has this many.

  struct SharedStorage {
    ClusterMailbox<float, kListSize> mailbox;
    alignas(16) Floats<kWarps> bounds;
  };

  __device__ __forceinline__ static SharedStorage& smem() {
    __shared__ SharedStorage storage;
    return storage;
  }

  const float* smem_maxima_ = nullptr;
  Floats<kListPerLane> lane_maxima_;
};

/// The candidates for the top k. Construct this before cluster_arrive_after_init(), and synchronize
/// the CTA between that and gather().
class CandidateList {
 public:
  /// With a larger k, the bound would usually let through more candidates than fit.
  static constexpr unsigned kMaxK = 128;

  __device__ __forceinline__ CandidateList() {
    if (threadIdx.x != 0) return;
    smem().gathered.init();
    smem().count = 0;
  }

  /// Sends the row's tokens at or above `bound` to CTA 0. If there are too many, it sends nothing
  /// and returns false. Every thread of the cluster calls this.
  template <class Row>
  __device__ __forceinline__ bool gather(const Row& row, float bound, ClusterScan& scan) {
    SharedStorage& storage = smem();
    row.for_each_sparse(bound, [&](const Token& token) {
      if (const unsigned slot = atomicInc(&storage.count, ~0U); slot < kListSize) {
        storage.local[slot] = token;
      }
    });
    __syncthreads();
    const unsigned local_count = storage.count;
    const auto by_cta = static_cast<std::uint32_t>(scan.by_cta(local_count));
    count_ = warp_sum(by_cta);
    if (count_ > kListSize) return false;

    const unsigned start = warp_sum(lane_id() < blockIdx.y ? by_cta : 0);
    if (threadIdx.x < local_count) {
      storage.gathered.send(0, start + threadIdx.x, storage.local[threadIdx.x]);
    }
    return true;
  }

  /// Sorts the candidates by column, as draw() requires, and sets to -inf those that have `k` or
  /// more larger ones. Every thread of CTA 0 calls this.
  template <int kThreads>
  __device__ __forceinline__ auto keep_top_k(unsigned k, const FixedPointScale& scale) const {
    constexpr unsigned kLanes = 4;  // Lanes that rank one candidate together.
    SharedStorage& storage = smem();
    if (threadIdx.x == 0) storage.gathered.expect(count_);
    if (threadIdx.x >= count_ && threadIdx.x < kListSize) {
      storage.gathered[threadIdx.x] = {-kInfinity, 1U << 30};
    }
    __syncthreads();  // `local` has been sent, so the result may overwrite it.
    const Token* tokens = storage.gathered.receive();
#pragma unroll 1
    for (unsigned first = warp_id() * kWarpSize / kLanes; first < count_;
         first += kThreads / kLanes) {
      const Token token = tokens[first + lane_id() / kLanes];
      std::uint32_t larger = 0, earlier = 0;
#pragma unroll 1
      for (unsigned start = 0; start < count_; start += kWarpSize) {
        const Token* others = tokens + start + lane_id() % kLanes * (kWarpSize / kLanes);
        // Adding the sign bit of a difference is cheaper than a comparison. The + 0.0F turns -0
        // into +0, so that the two zeros tie.
#pragma unroll
        for (int i = 0; i < kWarpSize / kLanes; ++i) {
          larger += bits_of(token.value + 0.0F - others[i].value) >> 31;
          earlier += (others[i].column - token.column) >> 31;
        }
      }
      std::uint32_t ranks = larger << 16 | earlier;
      ranks = lane_reduce(ranks, kLanes, [](auto a, auto b) { return a + b; });
      if (lane_id() % kLanes == 0 && first + lane_id() / kLanes < count_) {
        storage.local[ranks & 0xFFFF] = {ranks >> 16 < k ? token.value : -kInfinity, token.column};
      }
    }
    __syncthreads();
    return WarpTokens([&](int i) { return storage.local[i]; }, count_, scale);
  }

 private:
  struct SharedStorage {
    ClusterMailbox<Token, kListSize> gathered;
    alignas(16) Token local[kListSize];
    std::uint32_t count;
  };

  __device__ __forceinline__ static SharedStorage& smem() {
    __shared__ SharedStorage storage;
    return storage;
  }

  unsigned count_ = 0;
};

}  // namespace spotweld::gpu
