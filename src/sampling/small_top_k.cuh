// Top-k for k up to 128, in one pass over the row and with no histogram.
//
// Every CTA receives the maxima of the 256 groups of a StripedRow. If k of those maxima reach some
// bound, then at least k tokens do, and in most rows not many more. These candidates are sent to
// CTA 0, which ranks them by comparing all pairs. One of its warps then draws.
#pragma once

#include <cstdint>

#include "gpu/sm90/cluster_scan.cuh"
#include "sampling/striped_row.cuh"
#include "sampling/token_sets.cuh"

namespace spotweld::gpu {

struct TopKBound {
  float row_max;  ///< NaN if the row has one.
  float bound;    ///< At least k tokens reach this, unless it is -inf.
};

/// An all-gather of the groups' maxima, as ordered keys. Construct this before
/// cluster_arrive_after_init(), and synchronize the CTA before send().
class GroupMaxima {
 public:
  __device__ __forceinline__ GroupMaxima() {
    if (const GroupPlace place; place.member == 0) smem().keys[place.group] = 0;
    if (threadIdx.x < kWarpSize) smem().reaching[threadIdx.x] = 0;
    if (threadIdx.x == 0) smem().keys.init(), smem().largest = 0;
  }

  /// Reduces the threads' maxima within each group, and sends the result to the other CTAs.
  __device__ __forceinline__ void send(float thread_max) const {
    const GroupPlace place;
    auto& keys = smem().keys;
    atomicMax(&keys[place.group], ordered_key(thread_max));
    if (threadIdx.x == 0) keys.expect(kGroups - place.groups_in_cta);
    __syncthreads();
    if (place.member < gridDim.y && place.member != blockIdx.y) {
      keys.send(place.member, place.group, keys[place.group]);
    }
  }

  /// Receives the maxima. Each lane tries one of them as the bound, and the result is the largest
  /// that `k` maxima reach. The whole CTA calls this, once.
  __device__ __forceinline__ TopKBound bound_top_k(unsigned k) const {
    SharedStorage& storage = smem();
    const std::uint32_t* keys = storage.keys.receive();
    const std::uint32_t tried = keys[lane_id() * (kGroups / kWarpSize + 1) % kGroups];
    if (warp_id() < kGroups / kWarpSize) {
      const std::uint32_t* share = keys + warp_id() * kWarpSize;
      const auto reaches =
          Floats<kWarpSize>::from([&](int i) { return share[i] >= tried ? 1.0F : 0.0F; });
      atomicAdd(&storage.reaching[lane_id()], static_cast<std::uint32_t>(reaches.sum()));
      const std::uint32_t largest = warp_max(share[lane_id()]);
      if (lane_id() == 0) atomicMax(&storage.largest, largest);
    }
    __syncthreads();
    // The NaN that GPU arithmetic produces has the highest ordered key.
    const std::uint32_t bound = storage.reaching[lane_id()] >= k ? tried : ordered_key(-kInfinity);
    return {from_ordered_key(storage.largest),
            from_ordered_key(k == 1 ? storage.largest : warp_max(bound))};
  }

 private:
  struct SharedStorage {
    ClusterMailbox<std::uint32_t, kGroups> keys;
    std::uint32_t reaching[kWarpSize];
    std::uint32_t largest;
  };

  __device__ __forceinline__ static SharedStorage& smem() {
    __shared__ SharedStorage storage;
    return storage;
  }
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
    smem().strand_count = smem().count = 0;
  }

  /// Sends the row's tokens at or above `bound` to CTA 0. If there are too many, it sends nothing
  /// and returns false. Every thread of the cluster calls this.
  template <class Row>
  __device__ __forceinline__ bool gather(const Row& row, float bound, ClusterScan& scan) {
    SharedStorage& storage = smem();
    row.for_each_strand_reaching(bound, [&](int strand) {
      if (const unsigned slot = take_slot(storage.strand_count); slot < kListSize) {
        storage.strands[slot] = strand;
      }
    });
    __syncthreads();
    const unsigned strand_count = storage.strand_count;
    if (strand_count <= kListSize) {
      row.search_strands(storage.strands, strand_count, bound, [&](const Token& token) {
        if (const unsigned slot = take_slot(storage.count); slot < kListSize) {
          storage.local[slot] = token;
        }
      });
    }
    __syncthreads();
    const unsigned local_count = max(storage.count, strand_count);
    const auto by_cta = static_cast<std::uint32_t>(scan.by_cta(local_count));
    count_ = warp_sum(by_cta);
    if (count_ > kListSize) return false;

    const unsigned start = warp_sum(lane_id() < blockIdx.y ? by_cta : 0);
    if (threadIdx.x < local_count) {
      storage.gathered.send(0, start + threadIdx.x, storage.local[threadIdx.x]);
    }
    return true;
  }

  /// Every thread of CTA 0 calls this after a successful gather().
  __device__ __forceinline__ void expect() const {
    if (threadIdx.x == 0) smem().gathered.expect(count_);
    if (threadIdx.x >= count_ && threadIdx.x < kListSize) {
      smem().gathered[threadIdx.x] = {-kInfinity, 1U << 30};
    }
    __syncthreads();  // `local` has been sent, so keep_top_k() may overwrite it.
  }

  /// Sorts the candidates by column, as draw() requires, and sets to -inf those that have `k` or
  /// more larger ones. Every thread of CTA 0 calls this after expect().
  __device__ __forceinline__ void keep_top_k(unsigned k) const {
    constexpr unsigned kLanes = 4;  // Lanes that rank one candidate together.
    SharedStorage& storage = smem();
    const Token* tokens = storage.gathered.receive();
#pragma unroll 1
    for (unsigned first = warp_id() * kWarpSize / kLanes; first < count_;
         first += blockDim.x / kLanes) {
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
  }

  /// The result of keep_top_k(), for one warp to draw from.
  __device__ __forceinline__ auto kept(const TokenWeights& weights,
                                       const FixedPointScale& scale) const {
    return WarpTokens([](int i) { return smem().local[i]; }, count_, weights, scale);
  }

 private:
  static constexpr unsigned kListSize = 256;  ///< Every CTA has at least this many threads.

  struct SharedStorage {
    ClusterMailbox<Token, kListSize> gathered;
    alignas(16) Token local[kListSize];
    std::uint16_t strands[kListSize];
    std::uint32_t count, strand_count;
  };

  __device__ __forceinline__ static SharedStorage& smem() {
    __shared__ SharedStorage storage;
    return storage;
  }

  /// Few lanes get here at once. ptxas would combine their atomicAdd()s, which is slower.
  __device__ __forceinline__ static unsigned take_slot(std::uint32_t& count) {
    return atomicInc(&count, 1U << 30);
  }

  unsigned count_ = 0;
};

}  // namespace spotweld::gpu
