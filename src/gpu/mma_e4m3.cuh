// The warp-level product of E4M3 operands, on FP8 tensor cores where mma.sync can use them.
//
// SM89 and SM120 have that instruction (QMMA in SASS). For SM90 and SM100, ptxas accepts it, but
// emits conversions to FP16, two FP16 MMAs from zero, and four additions. Widening the operands
// here saves the additions, so those GPUs do as SM80 does.
#pragma once

#include "gpu/fp8_halves.cuh"

namespace spotweld::gpu {

/// The instruction itself. Requires SM89.
__device__ __forceinline__ void mma_e4m3_native(float* acc, uint4 a, uint2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

/// The same product in FP16. The compiler converts a fragment only once, however many MMAs use it.
__device__ __forceinline__ void mma_e4m3_widened(float* acc, uint4 a, uint2 b) {
  mma_halves(acc, e4m3_as_halves(a.x), e4m3_as_halves(a.y), e4m3_as_halves(b.x));
  mma_halves(acc, e4m3_as_halves(a.z), e4m3_as_halves(a.w), e4m3_as_halves(b.y));
}

/// Computes acc[0..3] += a @ b^T for K = 32. The operands have the bytes that mma() takes. FP8
/// tensor cores may keep fewer bits of the sum than FP32 has, so keep the chains short.
__device__ __forceinline__ void mma_e4m3(float* acc, uint4 a, uint2 b) {
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
  mma_e4m3_native(acc, a, b);
#else
  mma_e4m3_widened(acc, a, b);
#endif
}

}  // namespace spotweld::gpu
