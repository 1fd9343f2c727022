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

/// One pair of bfloat16 columns in each lane, as they are stored.
struct PackedPairs {
  FloatRegister words;
};

/// True if this build may use AVX-512's `vdpbf16ps`, and it is faster than the two FMAs it
/// replaces.
SPOTWELD_INLINE bool has_fast_bfloat16_dot() {
#ifdef __AVX512F__
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

/// Adds the products of the second columns to `acc`, and then those of the first.
SPOTWELD_INLINE FloatRegister add_products(const ColumnPairs& a, const ColumnPairs& b,
                                           FloatRegister acc) {
  return multiply_add(a.first, b.first, multiply_add(a.second, b.second, acc));
}

/// The same in one instruction, which treats subnormal numbers as zero. It needs
/// has_fast_bfloat16_dot().
SPOTWELD_INLINE FloatRegister add_products([[maybe_unused]] PackedPairs a,
                                           [[maybe_unused]] PackedPairs b, FloatRegister acc) {
#ifdef __AVX512F__
  asm("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(a.words), "v"(b.words));
#endif
  return acc;
}

SPOTWELD_INLINE ColumnPairs keep_in_register(const ColumnPairs& pairs) {
  return {keep_in_register(pairs.first), keep_in_register(pairs.second)};
}
SPOTWELD_INLINE PackedPairs keep_in_register(PackedPairs pairs) { return pairs; }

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
