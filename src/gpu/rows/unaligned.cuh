// Packs that are not one aligned 16-byte access. Nothing here touches a byte outside the row.
//
// A misaligned contiguous pack straddles two aligned chunks. Going element by element would
// multiply L2's requests by eight, so whole chunks are moved and the bytes spliced in registers.
// That leaves single elements for the ends of a row and for rows with a column stride. The
// functions stay out of line, as a kernel has a dozen calls and few registers to spare.
#pragma once

#include <cstdint>

#include "gpu/convert.cuh"
#include "gpu/rows/team.cuh"

namespace spotweld::gpu {

/// The 16 bytes that start `offset` bytes into `low`, with `high` following it.
__device__ __forceinline__ uint4 splice(uint4 low, uint4 high, unsigned offset) {
  std::uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = offset & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = offset & 4 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * offset); };
  return {word(0), word(1), word(2), word(3)};
}

/// The pack at `first`, of a row with `behind` columns before there and `ahead` from there on.
/// A negative `behind` puts the row's start inside the pack. Columns outside the row are zero.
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

/// Stores the elements from `begin` up to `end`, one by one.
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
  step == 1 ? scatter(1) : scatter(step);  // Most warps come here, so constant offsets pay.
}

/// Stores a warp's neighbouring packs of a misaligned contiguous row. All its lanes must call this.
template <class T>
__device__ __noinline__ void store_spliced(T* first, int ahead, Pack<T> pack) {
  constexpr int kSize = kPackSize<T>;
  const unsigned offset = reinterpret_cast<std::uintptr_t>(first) % kPackBytes;
  const auto before = [](std::uint32_t word) { return __shfl_up_sync(kFullMask, word, 1); };
  const uint4 mine = pack.bits;
  const uint4 previous{before(mine.x), before(mine.y), before(mine.z), before(mine.w)};

  // A lane with a whole pack stores the chunk that it shares with the lane before it.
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
