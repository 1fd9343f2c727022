// How the blocks of a cluster pass each other small values. A cluster is the grid's extent along y.
// More than one block needs Hopper, and what serves that case compiles to nothing for earlier GPUs.
#pragma once

#include <cstdint>

#include "gpu/sm90/barrier.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gpu {

/// In shared memory: slots of 4 or 8 bytes for the blocks of the cluster to fill.
///
/// Values travel by asynchronous stores that count down a barrier at the receiver. A cluster-wide
/// barrier would do too, but its release waits for all of a block's stores to global memory.
template <class Value, int kSlots>
class Mailbox {
 public:
  /// One thread of each block, before cluster_arrive_after_init().
  __device__ __forceinline__ void init() { filled_.init(1); }

  /// One thread of the receiving block, for each delivery. The values may be there already.
  __device__ __forceinline__ void expect(unsigned values) {
    if (gridDim.y > 1) filled_.arrive_expect_tx(values * sizeof(Value));
  }

  /// Fills a slot in the same mailbox of another block, or of this one.
  __device__ __forceinline__ void send([[maybe_unused]] unsigned block, unsigned slot,
                                       const Value& value) {
    if (gridDim.y == 1) return void(slots_[slot] = value);
#if __CUDA_ARCH__ >= 900
    const unsigned target = cluster_address(&slots_[slot], block);
    const unsigned barrier = cluster_address(&filled_, block);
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

  /// For the slots that nothing is sent to.
  __device__ __forceinline__ Value& operator[](unsigned slot) { return slots_[slot]; }

  /// Every thread: blocks until a delivery, counted from 0, is complete. A block that is sent
  /// anything must not exit before that.
  __device__ __forceinline__ const Value* receive(unsigned delivery = 0) {
    if (gridDim.y == 1) {
      __syncthreads();
      return slots_;
    }
    filled_.wait</*kFromCluster=*/true>(delivery % 2);
    return slots_;
  }

 private:
  alignas(16) Value slots_[kSlots];
  Mbarrier filled_;
};

/// Every thread, once its block's first thread has opened the mailboxes.
__device__ __forceinline__ void cluster_arrive_after_init() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y == 1) return;
  if (threadIdx.x == 0) fence_mbarrier_init();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

/// Every thread, before the first send: blocks until all blocks have announced theirs.
__device__ __forceinline__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

/// A barrier for the whole cluster. It publishes writes to shared memory, and no others.
__device__ __forceinline__ void cluster_sync() {
  if (gridDim.y == 1) return __syncthreads();
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

/// The same variable in the shared memory of a block of the cluster.
template <class Value>
__device__ __forceinline__ Value& map_shared_rank(Value& local, [[maybe_unused]] unsigned block) {
#if __CUDA_ARCH__ >= 900
  return *static_cast<Value*>(__cluster_map_shared_rank(&local, block));
#else
  return local;
#endif
}

/// The sum of a word of shared memory over the cluster's blocks, between two cluster_sync().
__device__ __forceinline__ std::uint32_t sum_over_blocks(const std::uint32_t& word) {
  if (gridDim.y == 1) return word;
  std::uint32_t total = 0;
#pragma unroll 8
  for (unsigned block = 0; block < gridDim.y; ++block) total += map_shared_rank(word, block);
  return total;
}

}  // namespace spotweld::gpu
