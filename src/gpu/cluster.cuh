// How the blocks of a cluster pass each other small values. Needs Hopper, and compiles to nothing
// for earlier GPUs. A cluster is the grid's extent along y.
#pragma once

#include <cstdint>

#include "gpu/ptx.cuh"
#include "gpu/team.hpp"

namespace spotweld::gpu {

/// In shared memory: a slot for each block of the cluster to fill, once.
///
/// Values travel by asynchronous stores that count down a barrier at the receiver. A cluster-wide
/// barrier would do too, but its release waits for all of a block's stores to global memory.
class Mailbox {
 public:
  /// One thread of each block, before announce_mailboxes().
  __device__ __forceinline__ void open() {
#if __CUDA_ARCH__ >= 900
    const unsigned barrier = shared_address(&filled_);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(gridDim.y * unsigned{sizeof slots_[0]})
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  /// Fills this block's slot in the same mailbox of another block, or of itself.
  __device__ __forceinline__ void send([[maybe_unused]] unsigned block,
                                       [[maybe_unused]] std::uint64_t value) {
#if __CUDA_ARCH__ >= 900
    const auto remote = [&](const void* local) {
      unsigned address = shared_address(local);
      asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
      return address;
    };
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                     remote(&slots_[blockIdx.y])),
                 "l"(value), "r"(remote(&filled_))
                 : "memory");
#endif
  }

  /// Blocks until every slot is filled. A block that is sent anything must not exit before that.
  __device__ __forceinline__ const std::uint64_t* receive() {
#if __CUDA_ARCH__ >= 900
    for (unsigned done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0; "
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(shared_address(&filled_))
          : "memory");
    }
#endif
    return slots_;
  }

 private:
  std::uint64_t slots_[RowTeam::kMaxBlocks];
  [[maybe_unused]] std::uint64_t filled_;
};

/// Every thread, once its block's mailboxes are open.
__device__ __forceinline__ void announce_mailboxes() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

/// Every thread, before the first send: blocks until all blocks have announced theirs.
__device__ __forceinline__ void wait_for_mailboxes() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

}  // namespace spotweld::gpu
