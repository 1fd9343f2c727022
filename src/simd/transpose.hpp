#pragma once

#include "simd/floats.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Transposes a square of registers. Each round swaps the off-diagonal quarters of every square of
/// side 2 * kSide along the way.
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
