// Warp-level reductions and searches. All 32 lanes must make each such call together.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/rows/team.hpp"

namespace spotweld::gpu {

inline constexpr unsigned kFullMask = 0xFFFFFFFF;

/// These three assume that blockDim.x is a multiple of the warp size.
__device__ __forceinline__ unsigned lane_id() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ unsigned warp_id() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ unsigned warps_in_cta() { return blockDim.x / kWarpSize; }

/// Converts a value of 4 or 8 bytes to and from an integer word, so that any such type can pass
/// through shuffles and shared memory.
template <class Value>
struct AsWord {
  __device__ __forceinline__ static std::uint64_t word(const Value& value) {
    std::uint64_t word = 0;
    memcpy(&word, &value, sizeof value);
    return word;
  }
  __device__ __forceinline__ static Value value(std::uint64_t word) {
    Value value;
    memcpy(&value, &word, sizeof value);
    return value;
  }
};

/// A butterfly all-reduce within each aligned group of `lanes` lanes, where `lanes` is a power of
/// two. Every lane of a group gets the same bits. With kFirstDistance above 1, only lanes whose ids
/// are equal modulo kFirstDistance are combined.
template <unsigned kFirstDistance = 1, class Value, class Combine>
__device__ __forceinline__ Value lane_reduce(Value value, unsigned lanes, Combine combine) {
  using Word = std::conditional_t<sizeof(Value) == 4, std::uint32_t, std::uint64_t>;
#pragma unroll
  for (unsigned distance = kFirstDistance; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    const auto mine = static_cast<Word>(AsWord<Value>::word(value));
    value = combine(value, AsWord<Value>::value(__shfl_xor_sync(kFullMask, mine, distance)));
  }
  return value;
}

/// The two usual forms of lane_reduce(). The maximum ignores NaN.
template <unsigned kFirstDistance = 1>
__device__ __forceinline__ float lane_sum(float value, unsigned lanes) {
  return lane_reduce<kFirstDistance>(value, lanes, [](float a, float b) { return a + b; });
}

template <unsigned kFirstDistance = 1>
__device__ __forceinline__ float lane_max(float value, unsigned lanes) {
  return lane_reduce<kFirstDistance>(value, lanes, [](float a, float b) { return fmaxf(a, b); });
}

__device__ __forceinline__ std::uint32_t warp_sum(std::uint32_t value) {
  return __reduce_add_sync(kFullMask, value);
}

/// redux.sync adds only 32-bit values, so this sums three 22-bit digits, which cannot overflow.
__device__ __forceinline__ std::uint64_t warp_sum(std::uint64_t value) {
  constexpr int kDigitBits = 22;
  std::uint64_t total = 0;
#pragma unroll
  for (int shift = 0; shift < 64; shift += kDigitBits) {
    const auto digit = static_cast<std::uint32_t>(value >> shift) % (1U << kDigitBits);
    total += std::uint64_t{warp_sum(digit)} << shift;
  }
  return total;
}

/// Returns the sum of `value` over this lane and the lanes before it.
template <class Int>
__device__ __forceinline__ Int warp_inclusive_sum(Int value) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const Int before = __shfl_up_sync(kFullMask, value, distance);
    if (lane_id() >= distance) value += before;
  }
  return value;
}

template <class Int>
struct SearchResult {
  unsigned item;
  Int within;  ///< The offset of the point from the start of the item.
};

/// Finds which of 32 * N items contains `point` when they are laid end to end. Lane l supplies the
/// lengths of items l * N to l * N + N - 1, and every lane gets the result. If `point` is past the
/// end, the result is item 32 * N, and `within` is the excess.
template <class Int, int N>
__device__ __forceinline__ SearchResult<Int> warp_search(const Int (&lengths)[N], Int point) {
  Int ends[N] = {lengths[0]};
#pragma unroll
  for (int i = 1; i < N; ++i) ends[i] = ends[i - 1] + lengths[i];
  const Int end = warp_inclusive_sum(ends[N - 1]);
  const unsigned lane = min(__popc(__ballot_sync(kFullMask, end <= point)), kWarpSize - 1);

  const Int in_lane = point - (end - ends[N - 1]);
  SearchResult<Int> mine{lane_id() * N, in_lane};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const bool passed = ends[i] <= in_lane;
    mine = {mine.item + passed, mine.within - passed * lengths[i]};
  }
  return {__shfl_sync(kFullMask, mine.item, lane), __shfl_sync(kFullMask, mine.within, lane)};
}

}  // namespace spotweld::gpu
