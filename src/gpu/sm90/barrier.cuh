// Barriers for a subset of a CTA's threads: mbarriers and named barriers. The Mbarrier methods need
// SM90, and compile to nothing for earlier GPUs.
#pragma once

#include <cstdint>

#include "gpu/ptx.cuh"

namespace spotweld::gpu {

/// Maps a variable in this CTA's smem to the address of the same variable in the cluster's CTA of
/// rank `cta_rank`.
__device__ __forceinline__ unsigned cluster_address(const void* local,
                                                    [[maybe_unused]] unsigned cta_rank) {
  unsigned address = smem_address(local);
#if __CUDA_ARCH__ >= 900
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(cta_rank));
#endif
  return address;
}

/// An mbarrier, which must live in shared memory. A phase completes when all of its arrivals have
/// been made and all of the transaction bytes that they announced have been written.
class Mbarrier {
 public:
  __device__ __forceinline__ void init([[maybe_unused]] unsigned arrivals) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(smem_address(this)), "r"(arrivals)
                 : "memory");
#endif
  }

  __device__ __forceinline__ void arrive() {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(smem_address(this)) : "memory");
#endif
  }

  /// Makes one arrival for the whole warp, which must call this together. After a branch around
  /// arrive(), ptxas may take a loop to diverge, and then keeps its state out of uniform registers.
  __device__ __forceinline__ void arrive_as_warp() {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p mbarrier.arrive.shared::cta.b64 _, [%0]; "
        "}" ::"r"(smem_address(this))
        : "memory");
#endif
  }

  /// Arrives once the cp.async copies that this thread has started are complete, without waiting.
  __device__ __forceinline__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(smem_address(this))
                 : "memory");
  }

  /// Arrives, and adds `bytes` to what the phase waits for. The transfer may already have finished.
  __device__ __forceinline__ void arrive_expect_tx([[maybe_unused]] unsigned bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(this)),
                 "r"(bytes)
                 : "memory");
#endif
  }

  /// Arrives at a barrier of any CTA in the cluster. `remote` comes from cluster_address().
  __device__ __forceinline__ static void arrive_remote([[maybe_unused]] unsigned remote) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote) : "memory");
#endif
  }

  /// The non-blocking form of wait(). If it returns true, it has had the full effect of wait().
  __device__ __forceinline__ bool test_wait([[maybe_unused]] unsigned parity) {
    unsigned complete = 0;
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; "
        "selp.b32 %0, 1, 0, done; }"
        : "=r"(complete)
        : "r"(smem_address(this)), "r"(parity)
        : "memory");
#endif
    return complete;
  }

  /// Waits for the phase with this parity to complete. On a new barrier, a wait for parity 1
  /// returns at once. kFromCluster acquires at cluster scope, which makes other CTAs' writes
  /// visible too.
  template <bool kFromCluster = false>
  __device__ __forceinline__ void wait([[maybe_unused]] unsigned parity) {
#if __CUDA_ARCH__ >= 900
#define SPOTWELD_WAIT(scope)                                                                     \
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.acquire." scope               \
               ".shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(smem_address(this)), \
               "r"(parity)                                                                       \
               : "memory")
    if constexpr (kFromCluster) {
      SPOTWELD_WAIT("cluster");
    } else {
      SPOTWELD_WAIT("cta");
    }
#undef SPOTWELD_WAIT
#endif
  }

  /// Waits for two barriers in the time of one.
  __device__ __forceinline__ static void wait_both([[maybe_unused]] Mbarrier& a,
                                                   [[maybe_unused]] unsigned parity_a,
                                                   [[maybe_unused]] Mbarrier& b,
                                                   [[maybe_unused]] unsigned parity_b) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred a, b; again: mbarrier.try_wait.parity.shared::cta.b64 a, [%0], %1; "
        "mbarrier.try_wait.parity.shared::cta.b64 b, [%2], %3; and.pred a, a, b; @!a bra again; "
        "}" ::"r"(smem_address(&a)),
        "r"(parity_a), "r"(smem_address(&b)), "r"(parity_b)
        : "memory");
#endif
  }

 private:
  [[maybe_unused]] std::uint64_t state_;
};

/// Makes this thread's Mbarrier::init() visible to the cluster at the next cluster barrier.
__device__ __forceinline__ void fence_mbarrier_init() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

/// One of a CTA's 16 hardware barriers, shared by `threads` threads in whole warps. Number 0
/// belongs to __syncthreads().
struct NamedBarrier {
  unsigned number;
  unsigned threads;

  __device__ __forceinline__ void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
  __device__ __forceinline__ void sync() const {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
};

}  // namespace spotweld::gpu
