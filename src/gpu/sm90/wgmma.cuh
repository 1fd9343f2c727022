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

// The instruction lists every accumulator register, and a thread has N / 2 of them. For each N,
// SPOTWELD_NAMES_N is that list in the asm text, and SPOTWELD_ACC_N is the matching list of
// operands, each with the constraint `c`.
#define SPOTWELD_NAMES_32 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define SPOTWELD_NAMES_64 \
  SPOTWELD_NAMES_32       \
  ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define SPOTWELD_NAMES_72 SPOTWELD_NAMES_64 ", %35, %36, %37, %38"
#define SPOTWELD_NAMES_80 SPOTWELD_NAMES_72 ", %39, %40, %41, %42"
#define SPOTWELD_NAMES_96 SPOTWELD_NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define SPOTWELD_NAMES_128 \
  SPOTWELD_NAMES_96        \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define SPOTWELD_NAMES_136 SPOTWELD_NAMES_128 ", %67, %68, %69, %70"
#define SPOTWELD_NAMES_160 \
  SPOTWELD_NAMES_136       \
  ", %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"
#define SPOTWELD_NAMES_192 \
  SPOTWELD_NAMES_160       \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define SPOTWELD_NAMES_224                                                                \
  SPOTWELD_NAMES_192                                                                      \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114"
#define SPOTWELD_NAMES_256                                                                 \
  SPOTWELD_NAMES_224                                                                       \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, " \
  "%129, %130"
#define SPOTWELD_FOUR(c, i) c(acc[i]), c(acc[i + 1]), c(acc[i + 2]), c(acc[i + 3])
#define SPOTWELD_SIXTEEN(c, i) \
  SPOTWELD_FOUR(c, i), SPOTWELD_FOUR(c, i + 4), SPOTWELD_FOUR(c, i + 8), SPOTWELD_FOUR(c, i + 12)
#define SPOTWELD_ACC_32(c) SPOTWELD_SIXTEEN(c, 0)
#define SPOTWELD_ACC_64(c) SPOTWELD_ACC_32(c), SPOTWELD_SIXTEEN(c, 16)
#define SPOTWELD_ACC_72(c) SPOTWELD_ACC_64(c), SPOTWELD_FOUR(c, 32)
#define SPOTWELD_ACC_80(c) SPOTWELD_ACC_72(c), SPOTWELD_FOUR(c, 36)
#define SPOTWELD_ACC_96(c) SPOTWELD_ACC_64(c), SPOTWELD_SIXTEEN(c, 32)
#define SPOTWELD_ACC_128(c) SPOTWELD_ACC_96(c), SPOTWELD_SIXTEEN(c, 48)
#define SPOTWELD_ACC_136(c) SPOTWELD_ACC_128(c), SPOTWELD_FOUR(c, 64)
#define SPOTWELD_ACC_160(c) SPOTWELD_ACC_128(c), SPOTWELD_SIXTEEN(c, 64)
#define SPOTWELD_ACC_192(c) SPOTWELD_ACC_160(c), SPOTWELD_SIXTEEN(c, 80)
#define SPOTWELD_ACC_224(c) SPOTWELD_ACC_192(c), SPOTWELD_SIXTEEN(c, 96)
#define SPOTWELD_ACC_256(c) SPOTWELD_ACC_224(c), SPOTWELD_SIXTEEN(c, 112)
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
  static_assert(std::is_same_v<T, std::int8_t>
                    ? kColumns == 128
                    : (kColumns % 32 == 0 && kColumns <= 256) || kColumns == 80);
  SPOTWELD_WGMMA_INT8(128, "%0, %1");
  SPOTWELD_WGMMA(32);
  SPOTWELD_WGMMA(64);
  SPOTWELD_WGMMA(80);
  SPOTWELD_WGMMA(96);
  SPOTWELD_WGMMA(128);
  SPOTWELD_WGMMA(160);
  SPOTWELD_WGMMA(192);
  SPOTWELD_WGMMA(224);
  SPOTWELD_WGMMA(256);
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
