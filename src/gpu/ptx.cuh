// Wrappers for single PTX instructions, and a few fences that steer the compiler. A wrapper for an
// SM90 instruction compiles to nothing for earlier GPUs.
//
// Programmatic dependent launch (PDL) lets a kernel start while the previous kernel in the stream
// is still running, and launch() turns it on for every kernel on the tuned path. Before pdl_wait(),
// a kernel may compute addresses and prefetch into L2, but it must not load or store anything that
// an earlier kernel may touch. Only a load that is repeated after the wait is exempt. For a small
// batch that early work is free. A kernel that starts early also inherits its predecessor's split
// of the SM's memory between L1 and smem.
#pragma once

#include <cuda_runtime.h>

namespace spotweld::gpu {

/// Converts a pointer into shared memory to the 32-bit address that PTX instructions take.
__device__ __forceinline__ unsigned smem_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Returns lane 0's `value`, which should be the same in every lane. The whole warp must call this.
/// ptxas cannot see through the shuffle, so it keeps the result in a register instead of
/// recomputing it at each use.
__device__ __forceinline__ unsigned warp_uniform(unsigned value) {
  return __shfl_sync(0xFFFFFFFF, value, 0);
}

/// Applies warp_uniform() to the address of a variable in shared memory.
template <class Value>
__device__ __forceinline__ Value& warp_uniform_smem(Value& variable) {
  return *static_cast<Value*>(__cvta_shared_to_generic(warp_uniform(smem_address(&variable))));
}

/// A compiler fence that returns `address` unchanged, but forces it to be computed here and not at
/// its first use.
__device__ __forceinline__ void* materialize(void* address) {
  asm volatile("" : "+l"(address));
  return address;
}

/// The forms of materialize() for a value and for a pack.
__device__ __forceinline__ void materialize(float& value) { asm volatile("" : "+f"(value)); }
__device__ __forceinline__ void materialize(uint4& pack) {
  asm volatile("" : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w));
}

/// Waits until the previous kernel in the stream has finished and its writes are visible.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Invalidates stale lines in L1. A kernel that skips pdl_wait() needs this to see the writes of
/// kernels that have already finished.
__device__ __forceinline__ void fence_acquire_gpu() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

/// Lets the next kernel in the stream start, once every CTA of this one has called this or exited.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Prefetches one cache line into L2. No value is read, so this is safe before pdl_wait().
__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Prefetches a range into L2 on SM90. `address` and `bytes` must be multiples of 16.
__device__ __forceinline__ void prefetch_l2([[maybe_unused]] const void* address,
                                            [[maybe_unused]] unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

/// The cache policy for data that is read only once. L2 evicts it first, and so keeps the code and
/// the activations of the kernels that follow.
__device__ __forceinline__ unsigned long long evict_first() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// Prefetches a range that will be read only once, with the same limits as prefetch_l2().
__device__ __forceinline__ void prefetch_streamed([[maybe_unused]] const void* address,
                                                  [[maybe_unused]] unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address),
               "r"(bytes), "l"(evict_first()));
#endif
}

/// Lets L2 drop an aligned 128-byte line without writing it back. Its contents become undefined.
__device__ __forceinline__ void discard_l2(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

/// Loads a pack that will be read only once. It is not allocated in L1, and L2 fetches the whole
/// 128-byte line without holding on to it.
__device__ __forceinline__ uint4 load_streamed(const void* address) {
  uint4 pack;
  asm volatile(
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
      : "l"(address), "l"(evict_first()));
  return pack;
}

/// Loads a pack from shared memory in one instruction. The compiler might split a plain load into
/// narrower ones to suit how the words are used.
__device__ __forceinline__ uint4 load_shared_pack(unsigned address) {
  uint4 pack;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
               : "r"(address)
               : "memory");
  return pack;
}

__device__ __forceinline__ void store_shared_pack(unsigned address, uint4 pack) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(pack.x), "r"(pack.y),
               "r"(pack.z), "r"(pack.w)
               : "memory");
}

/// Starts a 4-byte copy to shared memory, through L1.
__device__ __forceinline__ void cp_async_4(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem_address(shared)), "l"(global));
}

/// Starts a 16-byte copy to shared memory, bypassing L1.
__device__ __forceinline__ void cp_async_16(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(smem_address(shared)), "l"(global)
               : "memory");
}

/// Like cp_async_16(), but unless `present` is true it reads nothing, and writes zeros. kStreamed
/// is for data that is read only once, which L2 then evicts first.
template <bool kStreamed>
__device__ __forceinline__ void cp_async_16_or_zeros(unsigned shared, const void* global,
                                                     bool present) {
  const unsigned bytes = present ? 16 : 0;
  if constexpr (kStreamed) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(shared),
        "l"(global), "r"(bytes), "l"(evict_first())
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared),
                 "l"(global), "r"(bytes)
                 : "memory");
  }
}

/// Waits for all of this thread's cp.async copies.
__device__ __forceinline__ void cp_async_wait_all() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Commits the copies that this thread has started since its last commit as one group.
__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most the newest kPending of this thread's groups are incomplete.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Returns 2^value to within 2 ulp. A subnormal result is flushed to zero.
__device__ __forceinline__ float exp2_approx(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// Returns 1 / value to within 1 ulp. A subnormal result is flushed to zero.
__device__ __forceinline__ float reciprocal_approx(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// Rounds two values to FP16, with `first` in the low half. A negative value becomes 0.
__device__ __forceinline__ unsigned to_halves_relu(float first, float second) {
  unsigned pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

/// The larger of the two, or NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// Clamps `value` to [-limit, limit]. NaN stays NaN.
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
