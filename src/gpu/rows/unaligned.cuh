// The slow paths for packs that cannot be moved by one aligned 16-byte access. Nothing here touches
// a byte outside the row.
//
// A misaligned pack of a contiguous row straddles two aligned 16-byte chunks. Moving it element by
// element would make up to eight times as many L2 requests, so the code moves whole chunks and
// shifts the bytes in registers. Only the ends of a row, and rows with a column stride, go element
// by element. The functions are not inlined, because a kernel has a dozen call sites and few
// registers to spare.
#pragma once

#include <cstdint>

#include "gpu/convert.cuh"
#include "gpu/rows/team.cuh"

namespace spotweld::gpu {

/// Returns the 16 bytes that begin `offset` bytes into the concatenation of `low` and `high`.
__device__ __forceinline__ uint4 splice(uint4 low, uint4 high, unsigned offset) {
  std::uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = offset & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = offset & 4 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * offset); };
  return {word(0), word(1), word(2), word(3)};
}

/// Loads the pack that begins at `first`. The row has `behind` columns before that point and
/// `ahead` columns from it on. A negative `behind` means that the row starts inside the pack.
/// Columns outside the row are zero.
template <class T>
__device__ __noinline__ Pack<T> load_unaligned(const T* first, std::int64_t step, int behind,
                                               int ahead) {
  if (step == 1 && behind >= kPackSize<T> && ahead >= 2 * kPackSize<T>) {
    const unsigned offset = reinterpret_cast<std::uintptr_t>(first) % kPackBytes;
    const auto* chunks = reinterpret_cast<const uint4*>(first - offset / sizeof(T));
    return {splice(chunks[0], chunks[1], offset)};
  }
  T elements[kPackSize<T>];
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i)
    elements[i] = -behind <= i && i < ahead ? first[i * step] : T{};
  Pack<T> pack;
  memcpy(&pack, elements, sizeof pack);
  return pack;
}

/// Stores elements `begin` to `end - 1` of a pack one by one.
template <class T>
__device__ __noinline__ void store_elements(T* first, std::int64_t step, int begin, int end,
                                            Pack<T> pack) {
  T elements[kPackSize<T>];
  memcpy(elements, &pack, sizeof pack);
  const auto scatter = [&](auto stride) {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) {
      if (begin <= i && i < end) first[i * stride] = elements[i];
    }
  };
  // Most warps of a misaligned row get here, so unit stride is worth a copy with constant offsets.
  step == 1 ? scatter(1) : scatter(step);
}

/// Stores a warp's 32 consecutive packs in a misaligned contiguous row. All lanes must call this.
template <class T>
__device__ __noinline__ void store_spliced(T* first, int ahead, Pack<T> pack) {
  constexpr int kSize = kPackSize<T>;
  const unsigned offset = reinterpret_cast<std::uintptr_t>(first) % kPackBytes;
  const auto before = [](std::uint32_t word) { return __shfl_up_sync(kFullMask, word, 1); };
  const uint4 mine = pack.bits;
  const uint4 previous{before(mine.x), before(mine.y), before(mine.z), before(mine.w)};

  // A lane with a full pack stores the aligned chunk that holds the end of the previous lane's pack
  // and the start of its own. Elements that no such chunk covers are stored one by one.
  const int borrowed = offset / sizeof(T);
  const unsigned lane = threadIdx.x % kWarpSize;
  const bool shares_previous = lane > 0 && ahead >= kSize;
  const bool shares_next = lane < kWarpSize - 1 && ahead >= 2 * kSize;
  if (shares_previous) {
    *reinterpret_cast<uint4*>(first - borrowed) = splice(previous, mine, kPackBytes - offset);
  }
  store_elements(first, 1, shares_previous ? kSize - borrowed : 0,
                 shares_next ? kSize - borrowed : ahead, pack);
}

}  // namespace spotweld::gpu
