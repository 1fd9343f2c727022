// Barriers that some of a block's threads take part in. Mbarrier needs Hopper, and compiles to
// nothing for earlier GPUs.
#pragma once

#include <cstdint>

#include "gpu/ptx.cuh"

namespace spotweld::gpu {

/// Where a variable in this block's shared memory is in that of another block of the cluster.
__device__ __forceinline__ unsigned cluster_address(const void* local,
                                                    [[maybe_unused]] unsigned block) {
  unsigned address = smem_address(local);
#if __CUDA_ARCH__ >= 900
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
#endif
  return address;
}

/// In shared memory. A phase ends when all arrivals have come, and all the bytes that they expect.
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

  /// The bytes may have come already.
  __device__ __forceinline__ void arrive_expect_tx([[maybe_unused]] unsigned bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(this)),
                 "r"(bytes)
                 : "memory");
#endif
  }

  /// At the barrier with this cluster_address().
  __device__ __forceinline__ static void arrive_remote([[maybe_unused]] unsigned remote) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote) : "memory");
#endif
  }

  /// Whether wait() would return at once. If so, this does all that it does.
  __device__ __forceinline__ bool test_wait([[maybe_unused]] unsigned parity) {
    unsigned ended = 0;
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; "
        "selp.b32 %0, 1, 0, done; }"
        : "=r"(ended)
        : "r"(smem_address(this)), "r"(parity)
        : "memory");
#endif
    return ended;
  }

  /// Blocks until the latest phase of this parity has ended. A new barrier counts as past an odd
  /// one. `kFromCluster` makes the stores of other blocks' threads visible too.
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

 private:
  [[maybe_unused]] std::uint64_t state_;
};

/// Orders this thread's Mbarrier::init() before the next barrier of the whole cluster.
__device__ __forceinline__ void fence_mbarrier_init() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

/// One of the block's numbered barriers, for whole warps. Number 0 is __syncthreads().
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
