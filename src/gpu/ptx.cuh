// Inline PTX, a function for each instruction. Hopper's compile to nothing on earlier GPUs.
#pragma once

#include <cuda_runtime.h>

namespace spotweld::gpu {

__device__ __forceinline__ unsigned smem_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// The same value, which the assembler must then keep in a register and cannot compute again.
__device__ __forceinline__ unsigned pinned(unsigned value) {
  return __shfl_sync(0xFFFFFFFF, value, 0);
}

/// The same for where a variable in shared memory is.
template <class Value>
__device__ __forceinline__ Value& pinned_shared(Value& variable) {
  return *static_cast<Value*>(__cvta_shared_to_generic(pinned(smem_address(&variable))));
}

/// The same address, whose arithmetic the compiler cannot then put off until it is used.
__device__ __forceinline__ void* computed_now(void* address) {
  asm volatile("" : "+l"(address));
  return address;
}

/// Blocks until the previous kernel in the stream has finished and its writes are visible.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// In place of a wait: drops whatever L1 has from before the kernels that have finished.
__device__ __forceinline__ void fence_acquire_gpu() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

/// Lets the next kernel in the stream start, once every block of this one has said so or exited.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// A hint that reads nothing, so it is safe before pdl_wait().
__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// The same for a run of whole, aligned packs.
__device__ __forceinline__ void prefetch_l2([[maybe_unused]] const void* address,
                                            [[maybe_unused]] unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

/// Lets L2 drop an aligned line of 128 bytes without writing it back. Its bytes become undefined.
__device__ __forceinline__ void discard_l2(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

/// A pack that is read once, so it takes no room in L1. L2 fetches all of its line, and does
/// not hold on to it.
__device__ __forceinline__ uint4 load_streamed(const void* address) {
  uint4 pack;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
               : "l"(address));
  return pack;
}

/// One access, where the compiler might split it up to suit what is done with the words.
__device__ __forceinline__ uint4 load_shared_pack(unsigned address) {
  uint4 pack;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
               : "r"(address)
               : "memory");
  return pack;
}

/// Starts a 4-byte copy to shared memory, through L1.
__device__ __forceinline__ void cp_async_4(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem_address(shared)), "l"(global));
}

/// Starts a 16-byte copy to shared memory, past L1.
__device__ __forceinline__ void cp_async_16(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(smem_address(shared)), "l"(global)
               : "memory");
}

/// Blocks until this thread's asynchronous copies have landed.
__device__ __forceinline__ void cp_async_wait_all() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Makes a group of the asynchronous copies that this thread has started since the last one.
__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Blocks until all but its latest kPending groups have landed.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Within 2 ulp. A subnormal result becomes zero.
__device__ __forceinline__ float exp2_approx(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// Within 1 ulp. A subnormal result becomes zero.
__device__ __forceinline__ float reciprocal_approx(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// The larger of the two, or NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// `value`, with its magnitude held to `limit`. A NaN stays one.
__device__ __forceinline__ float clamp_or_nan(float value, float limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
#else
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  value = max_or_nan(value, -limit);
#endif
  return value;
}

}  // namespace spotweld::gpu
