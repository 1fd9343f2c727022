// Widens FP8 and FP4 codes to FP16, which represents all of their values exactly. This lets a
// kernel multiply quantized operands with the FP16 mma.sync that every supported GPU has.
#pragma once

#include <cstdint>

#include "gpu/convert.cuh"
#include "gpu/mma.cuh"
#include "spotweld/dtype.hpp"

namespace spotweld::gpu {

/// Converts four codes of any FP8 dtype to two half2 words, using no FP8 instructions.
__device__ __forceinline__ uint2 as_halves(DType dtype, std::uint32_t codes) {
  constexpr std::uint32_t kSigns = 0x80008000, kMagnitudes = 0x7F007F00;
  // `high_bytes` has a code in the high byte of each half. An E5M2 code there is already FP16.
  const auto pair = [dtype](std::uint32_t high_bytes) {
    if (dtype == DType::kFloat8E5M2) return high_bytes;
    const bool fnuz = dtype == DType::kFloat8E4M3Fnuz;
    const std::uint32_t magnitudes = high_bytes & kMagnitudes;
    const std::uint32_t nans =
        kSigns & (fnuz ? high_bytes & ~(magnitudes + kMagnitudes) : magnitudes + 0x01000100);
    // Align the E4M3 fields with FP16's, and then multiply to correct the exponent bias.
    std::uint32_t bits = (high_bytes & kSigns) | magnitudes >> 1 | (nans >> 15) * 0x7E00;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(fnuz ? 0x58005800 : 0x5C005C00));  // 128, 256
    return bits;
  };
  return {pair(__byte_perm(codes, 0, 0x1404)), pair(__byte_perm(codes, 0, 0x3424))};
}

/// Converts four E4M3 codes to two half2 words, with the conversion instruction where there is one.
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

/// Converts the four E2M1 codes in the low 16 bits of `codes` to E4M3 codes of the same values. The
/// two byte permutes are table look-ups, one for the magnitudes and one for the signs.
__device__ __forceinline__ std::uint32_t e2m1_as_e4m3(std::uint32_t codes) {
  return __byte_perm(0x3C383000, 0x4C484440, codes & 0x7777) |
         __byte_perm(0x8000, 0, codes >> 3 & 0x1111);
}

/// Computes acc[0..3] += a @ b^T for K = 16. Lane l passes four FP16 values from each of rows l / 4
/// (`upper`) and l / 4 + 8 (`lower`) of `a`, and the same four K indices from row l / 4 of `b`.
__device__ __forceinline__ void mma_halves(float* acc, uint2 upper, uint2 lower, uint2 b) {
  mma<__half>(acc, {upper.x, lower.x, upper.y, lower.y}, b);
}

}  // namespace spotweld::gpu
