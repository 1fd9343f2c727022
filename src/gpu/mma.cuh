// A warp's matrix instructions.
//
// An accumulator is 16 rows by 8 columns. Lane l has columns 2 * (l % 4) and the next, of row l / 4
// and then of row l / 4 + 8. A wider one, such as a warp's part of a wgmma, is these side by side.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace spotweld::gpu {

inline constexpr int kMmaRows = 16;
inline constexpr int kMmaColumns = 8;

/// Where a byte goes in a tile of lines that starts on a multiple of 8 lines. Packs change places
/// within their line, so that those of one column fall in different banks.
template <int kLineBytes>
__device__ __forceinline__ unsigned swizzled(unsigned offset) {
  return offset ^ (offset >> 3 & (kLineBytes - 16));
}

/// sums[0..3] += a @ b^T, for 16 rows of `a` and 8 of `b`, 16 values deep.
template <class T>
__device__ __forceinline__ void mma(float* sums, uint4 a, uint2 b) {
#define SPOTWELD_MMA(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, __half>) {
    SPOTWELD_MMA("f16");
  } else {
    SPOTWELD_MMA("bf16");
  }
#undef SPOTWELD_MMA
}

/// The same 32 values deep, from a lane's pack of each of its rows. The order of the depth is free,
/// as long as both operands agree on it.
template <class T>
__device__ __forceinline__ void mma_packs(float* sums, uint4 upper, uint4 lower, uint4 b) {
  mma<T>(sums, {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
  mma<T>(sums, {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
}

/// Of an 8 x 8 matrix of 16-bit values, of which lane l has pair l % 4 of row l / 4.
__device__ __forceinline__ std::uint32_t movmatrix_trans(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Four 8 x 8 matrices of 16-bit values, a word of each to a lane. Lane l gives the address in
/// shared memory of row l % 8 of matrix l / 8.
__device__ __forceinline__ uint4 ldmatrix_x4(unsigned address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

/// Its inverse, which needs Hopper.
__device__ __forceinline__ void stmatrix_x4(unsigned address, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

}  // namespace spotweld::gpu
