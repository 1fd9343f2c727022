// Codes as float16, which holds them all exactly, for the tensor cores that every GPU has.
#pragma once

#include <cstdint>

#include "gpu/convert.cuh"
#include "gpu/mma.cuh"
#include "spotweld/dtype.hpp"

namespace spotweld::gpu {

/// Four FP8 codes of any dtype, as two pairs.
__device__ __forceinline__ uint2 as_halves(DType dtype, std::uint32_t codes) {
  constexpr std::uint32_t kSigns = 0x80008000, kBodies = 0x7F007F00;
  const auto pair = [dtype](std::uint32_t high_bytes) {
    if (dtype == DType::kFloat8E5M2) return high_bytes;
    const bool fnuz = dtype == DType::kFloat8E4M3Fnuz;
    const std::uint32_t bodies = high_bytes & kBodies;
    const std::uint32_t nans =
        kSigns & (fnuz ? high_bytes & ~(bodies + kBodies) : bodies + 0x01000100);
    // Laid over float16's lowest exponents, and scaled back up.
    std::uint32_t bits = (high_bytes & kSigns) | bodies >> 1 | (nans >> 15) * 0x7E00;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(fnuz ? 0x58005800 : 0x5C005C00));  // 128, 256
    return bits;
  };
  return {pair(__byte_perm(codes, 0, 0x1404)), pair(__byte_perm(codes, 0, 0x3424))};
}

__device__ __forceinline__ uint2 e4m3_as_halves(std::uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
#else
  return as_halves(DType::kFloat8E4M3, codes);
#endif
}

/// The E4M3 codes of the values of the four E2M1 codes in the low half of a word.
__device__ __forceinline__ std::uint32_t e2m1_as_e4m3(std::uint32_t codes) {
  return __byte_perm(0x3C383000, 0x4C484440, codes & 0x7777) |
         __byte_perm(0x8000, 0, codes >> 3 & 0x1111);
}

/// sums[0..3] += a @ b^T, 16 values deep, from a lane's four of each of its rows.
__device__ __forceinline__ void mma_halves(float* sums, uint2 upper, uint2 lower, uint2 b) {
  mma<__half>(sums, {upper.x, lower.x, upper.y, lower.y}, b);
}

}  // namespace spotweld::gpu
