// Predicated forms of cp.async, for a loop that must stay one basic block.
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

}  // namespace spotweld::gpu
