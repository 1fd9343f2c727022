// Inline PTX, a function for each instruction. Hopper's compile to nothing on earlier GPUs.
#pragma once

#include <cuda_runtime.h>

namespace spotweld::gpu {

/// Blocks until the previous kernel in the stream has finished and its writes are visible.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel in the stream start, once every block of this one has said so or exited.
__device__ __forceinline__ void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// A hint that reads nothing, so it is safe before wait_for_predecessor().
__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// The same for a range whose address and size are multiples of 16.
__device__ __forceinline__ void prefetch_l2_bulk([[maybe_unused]] const void* address,
                                                 [[maybe_unused]] unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

/// Starts a 4-byte copy to shared memory, through L1.
__device__ __forceinline__ void copy_word_async(void* shared, const void* global) {
  const auto target = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(global));
}

/// Blocks until this thread's asynchronous copies have landed.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;"); }

}  // namespace spotweld::gpu
