// Matrix transposes for the CPU kernels.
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

/// Transposes a square matrix of kLanes rows in place.
inline void transpose(Floats* rows) {
  FloatRegister squares[kRegisters][kRegisters][kRegisterLanes];
  for (int row = 0; row < kLanes; ++row) {
    for (int part = 0; part < kRegisters; ++part) {
      squares[part][row / kRegisterLanes][row % kRegisterLanes] = rows[row].part[part];
    }
  }
  for (int first = 0; first < kLanes; first += kRegisterLanes) {
    for (int part = 0; part < kRegisters; ++part) {
      auto& square = squares[first / kRegisterLanes][part];
      transpose(square);
      for (int i = 0; i < kRegisterLanes; ++i) rows[first + i].part[part] = square[i];
    }
  }
}

/// Returns a register whose lane `i` is the sum of the lanes of `rows[i]`. Each sum is a tree that
/// first adds the upper half of the lanes to the lower half, as in Floats::sum().
template <int kSide = 1>
SPOTWELD_INLINE FloatRegister sum_each(const FloatRegister* rows) {
  if constexpr (kSide == kRegisterLanes) {
    return rows[0];
  } else {
    constexpr auto kKept = [](int k) { return k & kSide ? kRegisterLanes + k : k; };
    constexpr auto kMoved = [](int k) {
      return k & kSide ? k - kSide : kRegisterLanes + k + kSide;
    };
    const FloatRegister a = sum_each<2 * kSide>(rows), b = sum_each<2 * kSide>(rows + kSide);
    return pick<kKept>(a, b) + pick<kMoved>(b, a);
  }
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
