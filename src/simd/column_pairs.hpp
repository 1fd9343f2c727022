// The cheapest way to convert a chunk to FP32, for kernels that use each element only a few times.
//
// A chunk's columns form kPairs pairs. In bfloat16 a pair is two adjacent columns, because
// separating those needs no shuffle. In the other types it is columns i and i + kPairs.
#pragma once

#include <type_traits>

#include "simd/convert.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

inline constexpr int kPairs = kLanes / 2;
inline constexpr int kPairRegisters = kPairs / kRegisterLanes;

/// One pair of columns in each lane.
struct ColumnPairs {
  FloatRegister first, second;
};

/// Converts one of the kPairRegisters parts of a contiguous chunk of T.
template <class T>
SPOTWELD_INLINE ColumnPairs widen_pairs(const void* chunk, int part) {
  const auto* elements = static_cast<const typename T::Element*>(chunk);
  if constexpr (std::is_same_v<T, BFloat16>) {
    WordRegister words;
    __builtin_memcpy(&words, elements + 2 * kRegisterLanes * part, sizeof words);
    return {reinterpret_cast<FloatRegister>(words << 16),
            reinterpret_cast<FloatRegister>(words & 0xFFFF0000)};
  } else {
    typename T::Register first, second;
    __builtin_memcpy(&first, elements + kRegisterLanes * part, sizeof first);
    __builtin_memcpy(&second, elements + kRegisterLanes * part + kPairs, sizeof second);
    return {T::widen(first), T::widen(second)};
  }
}

/// Reorders a chunk, so that the first columns of T's pairs come before the second ones.
template <class T>
SPOTWELD_INLINE Floats to_pair_order(const Floats& chunk) {
  if constexpr (!std::is_same_v<T, BFloat16>) return chunk;
  Floats even = chunk, odd = chunk;
  unzip(even, odd);
  return Floats::from([&](int i) { return i < kPairRegisters ? even.part[i] : odd.part[i]; });
}

/// The inverse of to_pair_order().
template <class T>
SPOTWELD_INLINE Floats from_pair_order(const Floats& chunk) {
  if constexpr (!std::is_same_v<T, BFloat16>) return chunk;
  Floats even = chunk;
  Floats odd = Floats::from([&](int i) { return chunk.part[(i + kPairRegisters) % kRegisters]; });
  zip(even, odd);
  return even;
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
