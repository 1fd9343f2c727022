// An in-register matrix transpose for the CPU kernels.
#pragma once

#include "simd/floats.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Transposes a square matrix that has one row in each register. Each level of the recursion cuts
/// the matrix into squares of side 2 * kSide, and swaps the two off-diagonal quarters of each.
template <int kSide = kRegisterLanes / 2>
SPOTWELD_INLINE void transpose(FloatRegister (&rows)[kRegisterLanes]) {
  constexpr auto kUpper = [](int k) { return k & kSide ? kRegisterLanes + k - kSide : k; };
  constexpr auto kLower = [](int k) { return k & kSide ? kRegisterLanes + k : k + kSide; };
#pragma GCC unroll 16
  for (int i = 0; i < kRegisterLanes; ++i) {
    if (i & kSide) continue;
    const FloatRegister upper = rows[i], lower = rows[i + kSide];
    rows[i] = pick<kUpper>(upper, lower);
    rows[i + kSide] = pick<kLower>(upper, lower);
  }
  if constexpr (kSide > 1) transpose<kSide / 2>(rows);
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
