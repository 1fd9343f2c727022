// Synchronization and the exchange of small values among the CTAs of a cluster, through distributed
// shared memory. In this library a cluster is always the grid's y extent, so gridDim.y is its size
// and blockIdx.y is a CTA's rank.
//
// Unless it says otherwise, everything here also works for a single CTA, on any GPU. The code for
// larger clusters needs SM90, and compiles to nothing for earlier GPUs.
//
// No barrier here waits for a load from another CTA. Before the barrier that lets that CTA exit or
// overwrite the value, the reader must have stored it, or passed it to a shuffle or a reduction.
#pragma once

#include <cstdint>

#include "gpu/sm90/barrier.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gpu {

/// An array in each CTA's smem whose slots, of 4 or 8 bytes, any CTA in the cluster can write.
///
/// A sender uses st.async, which signals an mbarrier in the receiving CTA. A cluster barrier would
/// also work, but its release would wait for all of the CTA's outstanding global stores.
///
/// The order of use is init(), cluster_arrive_after_init() and cluster_wait() once, and then
/// send(), expect() and receive() for each round.
template <class Value, int kSlots>
class ClusterMailbox {
 public:
  /// One thread of each CTA must call this, before cluster_arrive_after_init().
  __device__ __forceinline__ void init() { filled_.init(1); }

  /// Announces how many values this CTA receives in a round. One of its threads must call this in
  /// each round, before or after the values arrive.
  __device__ __forceinline__ void expect(unsigned values) {
    if (gridDim.y > 1) filled_.arrive_expect_tx(values * sizeof(Value));
  }

  /// Writes a slot of this mailbox in the CTA of rank `cta_rank`, which may be the caller's own.
  __device__ __forceinline__ void send([[maybe_unused]] unsigned cta_rank, unsigned slot,
                                       const Value& value) {
    if (gridDim.y == 1) return void(slots_[slot] = value);
#if __CUDA_ARCH__ >= 900
    const unsigned target = cluster_address(&slots_[slot], cta_rank);
    const unsigned barrier = cluster_address(&filled_, cta_rank);
    const std::uint64_t word = AsWord<Value>::word(value);
    if constexpr (sizeof(Value) == 4) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(target),
          "r"(static_cast<std::uint32_t>(word)), "r"(barrier)
          : "memory");
    } else {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(target),
          "l"(word), "r"(barrier)
          : "memory");
    }
#endif
  }

  /// Gives direct access to a local slot, for filling those that no CTA sends to.
  __device__ __forceinline__ Value& operator[](unsigned slot) { return slots_[slot]; }

  /// Waits until all the values of a round, counted from 0, have arrived. Every thread of the CTA
  /// must call this. A CTA that is sent anything must not exit before it has received it.
  __device__ __forceinline__ const Value* receive(unsigned round = 0) {
    if (gridDim.y == 1) {
      __syncthreads();
      return slots_;
    }
    filled_.wait</*kFromCluster=*/true>(round % 2);
    return slots_;
  }

 private:
  alignas(16) Value slots_[kSlots];
  Mbarrier filled_;
};

/// The first half of a cluster barrier that orders no writes. Every thread must call this, and
/// later cluster_wait().
__device__ __forceinline__ void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

/// Tells the cluster that this CTA's mailboxes are ready. Every thread must call this, and thread 0
/// must have initialized the mailboxes first.
__device__ __forceinline__ void cluster_arrive_after_init() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y == 1) return;
  if (threadIdx.x == 0) fence_mbarrier_init();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

/// Waits until every CTA has arrived. Every thread must call this before the first send(), which
/// could otherwise reach an uninitialized mbarrier.
__device__ __forceinline__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

/// The form of cluster_arrive() that comes after this thread's writes to its CTA's smem. It does
/// not wait for global stores. The cluster must have several CTAs.
__device__ __forceinline__ void cluster_arrive_after_smem() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

/// Synchronizes the whole cluster. Across CTAs it orders only writes to shared memory.
__device__ __forceinline__ void cluster_sync() {
  if (gridDim.y == 1) return __syncthreads();
  cluster_arrive_after_smem();
  cluster_wait();
}

/// Returns the counterpart of the smem variable `local` in the CTA of rank `cta_rank`.
template <class Value>
__device__ __forceinline__ Value& map_shared_rank(Value& local,
                                                  [[maybe_unused]] unsigned cta_rank) {
#if __CUDA_ARCH__ >= 900
  return *static_cast<Value*>(__cluster_map_shared_rank(&local, cta_rank));
#else
  return local;
#endif
}

/// Loads the counterpart of `local` in the CTA of rank `cta_rank`, or zeros unless `predicate`.
/// It compiles only for SM90 and later.
__device__ __forceinline__ float4 load_from_rank(const float4& local, unsigned cta_rank,
                                                 bool predicate) {
  float4 value = {};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4]; }"
      : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
      : "r"(cluster_address(&local, cta_rank)), "r"(+predicate)
      : "memory");
  return value;
}

/// Sums a word of smem over all the CTAs of the cluster. One cluster_sync() must separate this from
/// the writes before it, and another must separate its use from any later write or exit.
__device__ __forceinline__ std::uint32_t cluster_sum(const std::uint32_t& word) {
  if (gridDim.y == 1) return word;
  std::uint32_t total = 0;
#pragma unroll 8
  for (unsigned rank = 0; rank < gridDim.y; ++rank) total += map_shared_rank(word, rank);
  return total;
}

}  // namespace spotweld::gpu
