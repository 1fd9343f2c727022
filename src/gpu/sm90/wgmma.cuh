// WGMMA, the asynchronous matrix instructions of a warpgroup (four consecutive warps). They exist
// only on sm_90a.
//
// The sequence is wgmma_fence(), some wgmma() calls, wgmma_commit() and wgmma_wait(). A function
// call anywhere in the kernel makes ptxas serialize the WGMMAs, which `-Xptxas -v` reports.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "gpu/mma.cuh"
#include "gpu/sm90/wgmma_registers.cuh"

namespace spotweld::gpu {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWgmmaRows = 64;
/// The K extent of one instruction in bytes: 16 elements of 16 bits, or 32 of FP8.
inline constexpr int kWgmmaKBytes = 32;

/// The matrix descriptor of a K-major operand in smem, with rows of 128 or 64 bytes in the swizzle
/// of that size. Adding a byte offset advances it, usually along K.
struct SmemDescriptor {
  std::uint64_t descriptor;

  template <int kRowBytes = 128>
  __device__ __forceinline__ static SmemDescriptor at(unsigned address) {
    constexpr std::uint64_t kSwizzle = std::uint64_t{kRowBytes == 128 ? 1 : 2} << 62;
    constexpr std::uint64_t kStrideOfEightRows = std::uint64_t{8 * kRowBytes / 16} << 32;
    return {kSwizzle | kStrideOfEightRows | (address & 0x3FFFF) / 16};
  }
  __device__ __forceinline__ SmemDescriptor operator+(unsigned bytes) const {
    return {descriptor + bytes / 16};
  }
};

/// The matrix descriptor of an MN-major 16-bit B operand, such as V in attention. Each swizzled
/// 128-byte row in smem holds 64 consecutive N indices for one K index.
struct TransposedSmemDescriptor {
  std::uint64_t descriptor;

  /// `box_bytes` is the distance from the tile of one group of 64 N indices to that of the next.
  __device__ __forceinline__ static TransposedSmemDescriptor at(unsigned address,
                                                                unsigned box_bytes) {
    return {SmemDescriptor::at(address).descriptor | box_bytes / 16 << 16};
  }
  /// Advances along K by a number of instructions, each of which consumes 16 rows of smem.
  __device__ __forceinline__ TransposedSmemDescriptor advance_k(unsigned instructions) const {
    return {descriptor + instructions * (16 * 128 / 16)};
  }
};

#define SPOTWELD_WGMMA_AS(Type, columns, types, constraint, a_and_b, modifiers, ...)               \
  if constexpr (kColumns == columns && std::is_same_v<T, Type>)                                    \
  asm volatile(                                                                                    \
      "{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n" #columns types \
      " {" SPOTWELD_NAMES_##columns "}, " a_and_b ", add" modifiers "; }"                          \
      : "+l"(a.descriptor), "+l"(b.descriptor), "+r"(accumulate),                                  \
        SPOTWELD_ACC_##columns(constraint)                                                         \
      : __VA_ARGS__)
#define SPOTWELD_WGMMA_HALVES(columns, a_and_b, transposes, ...)                            \
  SPOTWELD_WGMMA_AS(__half, columns, "k16.f32.f16.f16", "+f", a_and_b, ", 1, 1" transposes, \
                    __VA_ARGS__);                                                           \
  SPOTWELD_WGMMA_AS(__nv_bfloat16, columns, "k16.f32.bf16.bf16", "+f", a_and_b,             \
                    ", 1, 1" transposes, __VA_ARGS__)
#define SPOTWELD_WGMMA_E4M3(columns, a_and_b, ...)                                        \
  SPOTWELD_WGMMA_AS(__nv_fp8_e4m3, columns, "k32.f32.e4m3.e4m3", "+f", a_and_b, ", 1, 1", \
                    __VA_ARGS__)
#define SPOTWELD_WGMMA_INT8(columns, a_and_b, ...) \
  SPOTWELD_WGMMA_AS(std::int8_t, columns, "k32.s32.s8.s8", "+r", a_and_b, "", __VA_ARGS__)
#define SPOTWELD_WGMMA(columns)                       \
  SPOTWELD_WGMMA_HALVES(columns, "%0, %1", ", 0, 0"); \
  SPOTWELD_WGMMA_E4M3(columns, "%0, %1")

/// The accumulator of a WGMMA whose operands are of type T.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, std::int8_t>, int, float>;

/// Starts acc = a @ b^T, or acc += a @ b^T if `accumulate` is nonzero, with M = 64 and N =
/// kColumns. Each warp gets 16 rows of the result, in the layout that gpu/mma.cuh describes.
template <class T, int kColumns>
__device__ __forceinline__ void wgmma(Accumulator<T>* acc, SmemDescriptor a, SmemDescriptor b,
                                      unsigned accumulate) {
  static_assert(std::is_same_v<T, std::int8_t> ? kColumns == 128
                                               : kColumns % 8 == 0 && kColumns <= 256);
  SPOTWELD_WGMMA_INT8(128, "%0, %1");
  SPOTWELD_FOR_EACH_N(SPOTWELD_WGMMA);
}

/// The form of wgmma() for an MN-major B operand.
template <class T, int kColumns>
__device__ __forceinline__ void wgmma(float* acc, SmemDescriptor a, TransposedSmemDescriptor b,
                                      unsigned accumulate) {
  static_assert(kColumns == 256 && sizeof(T) == 2);
  SPOTWELD_WGMMA_HALVES(256, "%0, %1", ", 0, 1");
}

/// The form of wgmma() that takes A from registers, in the layout of mma(). Those registers must
/// not change until the WGMMA has completed.
template <class T, int kColumns, class Operand>
__device__ __forceinline__ void wgmma(Accumulator<T>* acc, uint4 a_fragment, Operand b,
                                      unsigned accumulate) {
  static_assert(kColumns == 128 ||
                (sizeof(T) == 2 &&
                 (kColumns == 64 || kColumns == 96 || kColumns == 192 || kColumns == 256)) ||
                (std::is_same_v<T, __nv_fp8_e4m3> && (kColumns == 72 || kColumns == 136)));
  SmemDescriptor a = {};  // Unused, but it keeps the asm operands numbered as in the other forms.
#define SPOTWELD_A                                                            \
  "r"(a_fragment.x), "r"(a_fragment.y), "r"(a_fragment.z), "r"(a_fragment.w), \
      "n"(+std::is_same_v<Operand, TransposedSmemDescriptor>)
  SPOTWELD_WGMMA_HALVES(64, "{%35, %36, %37, %38}, %1", ", %39", SPOTWELD_A);
  SPOTWELD_WGMMA_HALVES(96, "{%51, %52, %53, %54}, %1", ", %55", SPOTWELD_A);
  SPOTWELD_WGMMA_HALVES(128, "{%67, %68, %69, %70}, %1", ", %71", SPOTWELD_A);
  SPOTWELD_WGMMA_HALVES(192, "{%99, %100, %101, %102}, %1", ", %103", SPOTWELD_A);
  SPOTWELD_WGMMA_HALVES(256, "{%131, %132, %133, %134}, %1", ", %135", SPOTWELD_A);
  SPOTWELD_WGMMA_E4M3(72, "{%39, %40, %41, %42}, %1", SPOTWELD_A);
  SPOTWELD_WGMMA_E4M3(128, "{%67, %68, %69, %70}, %1", SPOTWELD_A);
  SPOTWELD_WGMMA_E4M3(136, "{%71, %72, %73, %74}, %1", SPOTWELD_A);
  SPOTWELD_WGMMA_INT8(128, "{%67, %68, %69, %70}, %1", SPOTWELD_A);
#undef SPOTWELD_A
}

/// Calls `run.operator()<N>()` with the least WGMMA width N, from kLeast to kMost, that covers
/// `columns`. A kernel can then size its tiles at run time, with one copy of its mainloop for each
/// width. `columns` must be the same in the whole warpgroup.
template <int kLeast, int kMost, class Run>
__device__ __forceinline__ void with_wgmma_width([[maybe_unused]] int columns, Run run) {
  if constexpr (kLeast == kMost) {
    run.template operator()<kMost>();
  } else {
    constexpr int kMiddle = (kLeast + kMost) / 2 / kMmaColumns * kMmaColumns;
    if (columns <= kMiddle) return with_wgmma_width<kLeast, kMiddle>(columns, run);
    with_wgmma_width<kMiddle + kMmaColumns, kMost>(columns, run);
  }
}

/// Orders earlier accesses to accumulator and A registers before the WGMMAs that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Commits the WGMMAs that were started since the last commit as one group.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most the newest kPending groups are incomplete.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// A compiler fence that keeps uses of the accumulator from moving across this point. The compiler
/// does not know that WGMMA writes it asynchronously, so this must follow wgmma_wait().
template <int N>
__device__ __forceinline__ void fence_operand(float (&acc)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

template <int N>
__device__ __forceinline__ void fence_operand(int (&acc)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(acc[i])::"memory");
}

/// A compiler fence that forces both descriptors to be computed here and not at their first use.
__device__ __forceinline__ void fence_operand(SmemDescriptor& a, SmemDescriptor& b) {
  asm volatile("" : "+l"(a.descriptor), "+l"(b.descriptor));
}

/// Lowers the warpgroup's registers to kRegisters a thread, and returns the rest to the CTA's pool.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Raises the warpgroup's registers to kRegisters a thread, waiting until the pool has enough.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace spotweld::gpu
