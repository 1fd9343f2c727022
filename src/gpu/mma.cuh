// Warp-level tensor core instructions (mma.sync, ldmatrix and stmatrix), and the shared-memory
// swizzle.
//
// An accumulator fragment covers 16 rows by 8 columns. Lane l holds four elements: columns 2 * (l %
// 4) and 2 * (l % 4) + 1 of row l / 4, and then the same columns of row l / 4 + 8. A wider
// accumulator, such as a warp's share of a WGMMA, is several of these side by side.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace spotweld::gpu {

inline constexpr int kMmaRows = 16;
inline constexpr int kMmaColumns = 8;

/// Applies TMA's 32-, 64- or 128-byte swizzle to a byte offset in a tile with rows of kRowBytes.
/// The swizzle permutes the 16-byte packs within each row, so that a column of packs is spread over
/// all the banks. The tile must be aligned to the size of 8 rows.
template <int kRowBytes>
__device__ __forceinline__ unsigned swizzled(unsigned offset) {
  return offset ^ (offset >> 3 & (kRowBytes - 16));
}

/// Computes acc[0..3] += a @ b^T with one m16n8k16 mma.sync. T is __half or __nv_bfloat16.
template <class T>
__device__ __forceinline__ void mma(float* acc, uint4 a, uint2 b) {
#define SPOTWELD_MMA(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, __half>) {
    SPOTWELD_MMA("f16");
  } else {
    SPOTWELD_MMA("bf16");
  }
#undef SPOTWELD_MMA
}

/// Computes acc[0..3] += a @ b^T for K = 32, straight from packs as they lie in memory. Lane l
/// passes one pack from each of rows l / 4 (`upper`) and l / 4 + 8 (`lower`) of `a`, and the same K
/// indices from row l / 4 of `b`. This permutes K relative to the instruction's layout, which is
/// harmless because both operands are permuted alike.
template <class T>
__device__ __forceinline__ void mma_packs(float* acc, uint4 upper, uint4 lower, uint4 b) {
  mma<T>(acc, {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
  mma<T>(acc, {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
}

/// Transposes an 8 x 8 matrix of 16-bit values, in which lane l holds pair l % 4 of row l / 4.
__device__ __forceinline__ std::uint32_t movmatrix_trans(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Loads four 8 x 8 matrices of 16-bit values, giving each lane one word of each. Lane l passes the
/// smem address of row l % 8 of matrix l / 8.
__device__ __forceinline__ uint4 ldmatrix_x4(unsigned address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

/// Like ldmatrix_x4(), but transposes each matrix.
__device__ __forceinline__ uint4 ldmatrix_x4_trans(unsigned address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

/// Stores four 8 x 8 matrices, with the same layout and addresses as ldmatrix_x4(). Requires SM90.
__device__ __forceinline__ void stmatrix_x4(unsigned address, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

}  // namespace spotweld::gpu
