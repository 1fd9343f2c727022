// Further forms of cp.async and of a load. The predicated ones let a loop stay one basic block.
#pragma once

#include "gpu/ptx.cuh"

namespace spotweld::gpu {

/// Like cp_async_16(), but does nothing unless `wanted`. L2 fetches the whole 128-byte line.
__device__ __forceinline__ void cp_async_16_if(bool wanted, void* shared, const void* global) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "@wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(smem_address(shared)),
      "l"(global), "r"(int{wanted})
      : "memory");
}

/// Like cp_async_4(), but does nothing unless `wanted`.
__device__ __forceinline__ void cp_async_4_if(bool wanted, void* shared, const void* global) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "@wanted cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(smem_address(shared)),
      "l"(global), "r"(int{wanted})
      : "memory");
}

/// Like cp_async_16(), but through L1.
__device__ __forceinline__ void cp_async_16_cached(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(smem_address(shared)), "l"(global)
               : "memory");
}

/// Leaves `bits` as it is unless `wanted`. No select follows the load, so nothing waits for it.
__device__ __forceinline__ void load_16_bits_if(bool wanted, std::uint32_t& bits,
                                                const void* global) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted ld.global.u16 %0, [%1]; }"
               : "+r"(bits)
               : "l"(global), "r"(int{wanted})
               : "memory");
}

}  // namespace spotweld::gpu
