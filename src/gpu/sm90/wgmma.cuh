// The matrix instructions of a warpgroup, which is four warps. Only sm_90a has them.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "gpu/mma.cuh"

namespace spotweld::gpu {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWgmmaRows = 64;
/// How much of a row one instruction takes.
inline constexpr int kWgmmaDepthBytes = 32;

/// An operand in shared memory: swizzled() lines of 128 bytes, one for each row.
struct SmemDescriptor {
  std::uint64_t descriptor;

  __device__ __forceinline__ static SmemDescriptor at(unsigned address) {
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    constexpr std::uint64_t kEightLinesApart = std::uint64_t{8 * 128 / 16} << 32;
    return {kSwizzle128 | kEightLinesApart | (address & 0x3FFFF) / 16};
  }
  __device__ __forceinline__ SmemDescriptor operator+(unsigned bytes) const {
    return {descriptor + bytes / 16};
  }
};

/// A 16-bit `b` whose transpose is in shared memory: a line has 64 of its rows, at one depth.
struct TransposedSmemDescriptor {
  std::uint64_t descriptor;

  /// The lines of the next 64 rows are `box_bytes` further on.
  __device__ __forceinline__ static TransposedSmemDescriptor at(unsigned address,
                                                                unsigned box_bytes) {
    return {SmemDescriptor::at(address).descriptor | box_bytes / 16 << 16};
  }
  /// After so many instructions along the depth.
  __device__ __forceinline__ TransposedSmemDescriptor step(unsigned steps) const {
    return {descriptor + steps * (16 * 128 / 16)};
  }
};

// The instruction names each register of its accumulator, of which there are half its columns.
#define SPOTWELD_NAMES_32 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define SPOTWELD_NAMES_64 \
  SPOTWELD_NAMES_32       \
  ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define SPOTWELD_NAMES_96 \
  SPOTWELD_NAMES_64       \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50"
#define SPOTWELD_NAMES_128 \
  SPOTWELD_NAMES_96        \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define SPOTWELD_NAMES_160 \
  SPOTWELD_NAMES_128       \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"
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
#define SPOTWELD_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SPOTWELD_SIXTEEN(i) \
  SPOTWELD_FOUR(i), SPOTWELD_FOUR(i + 4), SPOTWELD_FOUR(i + 8), SPOTWELD_FOUR(i + 12)
#define SPOTWELD_SUMS_32 SPOTWELD_SIXTEEN(0)
#define SPOTWELD_SUMS_64 SPOTWELD_SUMS_32, SPOTWELD_SIXTEEN(16)
#define SPOTWELD_SUMS_96 SPOTWELD_SUMS_64, SPOTWELD_SIXTEEN(32)
#define SPOTWELD_SUMS_128 SPOTWELD_SUMS_96, SPOTWELD_SIXTEEN(48)
#define SPOTWELD_SUMS_160 SPOTWELD_SUMS_128, SPOTWELD_SIXTEEN(64)
#define SPOTWELD_SUMS_192 SPOTWELD_SUMS_160, SPOTWELD_SIXTEEN(80)
#define SPOTWELD_SUMS_224 SPOTWELD_SUMS_192, SPOTWELD_SIXTEEN(96)
#define SPOTWELD_SUMS_256 SPOTWELD_SUMS_224, SPOTWELD_SIXTEEN(112)
#define SPOTWELD_WGMMA_AS(columns, types, a_and_b, transposes, ...)                                \
  asm volatile(                                                                                    \
      "{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n" #columns types \
      " {" SPOTWELD_NAMES_##columns "}, " a_and_b ", add, 1, 1" transposes "; }"                   \
      : "+l"(a.descriptor), "+l"(b.descriptor), "+r"(adds), SPOTWELD_SUMS_##columns                \
      : __VA_ARGS__)
#define SPOTWELD_WGMMA_HALVES(columns, ...)                              \
  if constexpr (kColumns == columns && std::is_same_v<T, __half>)        \
    SPOTWELD_WGMMA_AS(columns, "k16.f32.f16.f16", __VA_ARGS__);          \
  if constexpr (kColumns == columns && std::is_same_v<T, __nv_bfloat16>) \
  SPOTWELD_WGMMA_AS(columns, "k16.f32.bf16.bf16", __VA_ARGS__)
#define SPOTWELD_WGMMA(columns)                                          \
  SPOTWELD_WGMMA_HALVES(columns, "%0, %1", ", 0, 0");                    \
  if constexpr (kColumns == columns && std::is_same_v<T, __nv_fp8_e4m3>) \
  SPOTWELD_WGMMA_AS(columns, "k32.f32.e4m3.e4m3", "%0, %1", "")

/// Starts sums = a @ b^T, plus sums if `adds`, for kWgmmaRows rows of `a` and kColumns of `b`.
/// Each warp has 16 rows of the result.
template <class T, int kColumns>
__device__ __forceinline__ void wgmma(float* sums, SmemDescriptor a, SmemDescriptor b,
                                      unsigned adds) {
  static_assert(kColumns % 32 == 0 && kColumns <= 256);
  SPOTWELD_WGMMA(32);
  SPOTWELD_WGMMA(64);
  SPOTWELD_WGMMA(96);
  SPOTWELD_WGMMA(128);
  SPOTWELD_WGMMA(160);
  SPOTWELD_WGMMA(192);
  SPOTWELD_WGMMA(224);
  SPOTWELD_WGMMA(256);
}

template <class T, int kColumns>
__device__ __forceinline__ void wgmma(float* sums, SmemDescriptor a, TransposedSmemDescriptor b,
                                      unsigned adds) {
  static_assert(kColumns == 256 && sizeof(T) == 2);
  SPOTWELD_WGMMA_HALVES(256, "%0, %1", ", 0, 1");
}

/// The same with `a` in registers, as mma() takes it. They are in use until the batch is done.
template <class T, int kColumns, class Operand>
__device__ __forceinline__ void wgmma(float* sums, uint4 held, Operand b, unsigned adds) {
  static_assert(kColumns == 128 && sizeof(T) == 2);
  SmemDescriptor a = {};  // Not read. It keeps the other operands' numbers.
  SPOTWELD_WGMMA_HALVES(128, "{%67, %68, %69, %70}, %1", ", %71", "r"(held.x), "r"(held.y),
                        "r"(held.z), "r"(held.w),
                        "n"(+std::is_same_v<Operand, TransposedSmemDescriptor>));
}

/// Comes before a batch of wgmma().
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Comes after one.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Blocks until all but the latest kPending batches are done.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of the sums to before this point.
template <int N>
__device__ __forceinline__ void fence_operand(float (&sums)[N]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

/// Keeps it from putting off the making of two operands until after this point.
__device__ __forceinline__ void fence_operand(SmemDescriptor& a, SmemDescriptor& b) {
  asm volatile("" : "+l"(a.descriptor), "+l"(b.descriptor));
}

/// The warpgroup returns registers to its block, down to kEach for a thread.
template <int kEach>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kEach));
}

/// It takes them, and blocks until they are there.
template <int kEach>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kEach));
}

}  // namespace spotweld::gpu
