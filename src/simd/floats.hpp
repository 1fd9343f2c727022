// Floats, the vector type of the CPU kernels: 32 floats, held in as many SIMD registers as the
// instruction set needs. It has the same arithmetic as gpu::Floats, so one formula serves both back
// ends.
//
// Every build uses 32 lanes, so sums associate in the same way and all builds give the same bits.
// 32 is also a whole number of MXFP8 and NVFP4 blocks.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/common.hpp"
#include "simd/isa.hpp"

// The inline namespace is named after the instruction set, which keeps the builds' symbols apart.
namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

inline constexpr Isa kThisIsa = Isa::SPOTWELD_ISA;

#if defined(__AVX512F__)
inline constexpr int kRegisterLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kRegisterLanes = 8;
#else
inline constexpr int kRegisterLanes = 4;
#endif
inline constexpr int kLanes = 32;
inline constexpr int kRegisters = kLanes / kRegisterLanes;

using FloatRegister = float __attribute__((vector_size(kRegisterLanes * 4)));
using WordRegister = std::uint32_t __attribute__((vector_size(kRegisterLanes * 4)));

/// a * b + c, rounded once.
SPOTWELD_INLINE FloatRegister multiply_add(FloatRegister a, FloatRegister b, FloatRegister c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  for (int lane = 0; lane < kRegisterLanes; ++lane) {
    c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  }
  return c;
#endif
}

/// Returns `a > b ? a : b`, which is `b` if either is NaN. It uses intrinsics because g++ 12 would
/// emit a compare and a blend.
SPOTWELD_INLINE FloatRegister greater(FloatRegister a, FloatRegister b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

/// Returns `a < b ? a : b`, which is `b` if either is NaN.
SPOTWELD_INLINE FloatRegister lesser(FloatRegister a, FloatRegister b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

SPOTWELD_INLINE FloatRegister splat(float value) { return value - FloatRegister{}; }

/// Forces `values` into a register. g++ would otherwise reload them in each instruction that uses
/// them.
SPOTWELD_INLINE FloatRegister keep_in_register(FloatRegister values) {
#ifdef __AVX2__
  asm("" : "+v"(values));
#endif
  return values;
}

struct Floats {
  FloatRegister part[kRegisters];

  /// Builds a Floats whose register `i` is `make(i)`.
  template <class Make>
  SPOTWELD_INLINE static Floats from(Make make) {
    Floats result;
#pragma GCC unroll 8
    for (int i = 0; i < kRegisters; ++i) result.part[i] = make(i);
    return result;
  }

  SPOTWELD_INLINE static Floats all(float value) {
    return from([&](int) { return splat(value); });
  }

  SPOTWELD_INLINE float operator[](int lane) const {
    return part[lane / kRegisterLanes][lane % kRegisterLanes];
  }

  /// Keeps the first `count` lanes, and puts `filler` in the others.
  SPOTWELD_INLINE Floats first(int count, float filler = 0) const {
    if (count == kLanes) return *this;
    Floats result = *this;
    for (int lane = count; lane < kLanes; ++lane) {
      result.part[lane / kRegisterLanes][lane % kRegisterLanes] = filler;
    }
    return result;
  }

  /// Adds the lanes in a fixed tree, whose order does not depend on the register width.
  SPOTWELD_INLINE float sum() const {
    float lanes[kLanes];
    __builtin_memcpy(lanes, part, sizeof lanes);
#pragma GCC unroll 5
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
    }
    return lanes[0];
  }

  SPOTWELD_INLINE Floats operator-() const {
    return from([&](int i) { return -part[i]; });
  }
  SPOTWELD_INLINE friend Floats operator+(const Floats& a, const Floats& b) {
    return from([&](int i) { return a.part[i] + b.part[i]; });
  }
  SPOTWELD_INLINE friend Floats operator-(const Floats& a, const Floats& b) {
    return from([&](int i) { return a.part[i] - b.part[i]; });
  }
  SPOTWELD_INLINE friend Floats operator*(const Floats& a, const Floats& b) {
    return from([&](int i) { return a.part[i] * b.part[i]; });
  }
  SPOTWELD_INLINE friend Floats fma(const Floats& a, const Floats& b, const Floats& c) {
    return from([&](int i) { return multiply_add(a.part[i], b.part[i], c.part[i]); });
  }
};

/// A compile-time shuffle. Lane `i` of the result is lane `kPick(i)` of `low` and `high` joined.
template <auto kPick, class Register>
SPOTWELD_INLINE Register pick(Register low, Register high) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(low, high, kPick(kLane)...);
  }
  (std::make_integer_sequence<int, sizeof low / sizeof low[0]>{});
}

/// Deinterleaves `a` followed by `b`: the even lanes go to `a` and the odd lanes to `b`.
SPOTWELD_INLINE void unzip(Floats& a, Floats& b) {
  const Floats both[] = {a, b};
  const auto part = [&](int i) { return both[i / kRegisters].part[i % kRegisters]; };
  a = Floats::from(
      [&](int i) { return pick<[](int k) { return 2 * k; }>(part(2 * i), part(2 * i + 1)); });
  b = Floats::from(
      [&](int i) { return pick<[](int k) { return 2 * k + 1; }>(part(2 * i), part(2 * i + 1)); });
}

/// Interleaves `a` and `b`, which is the inverse of unzip().
SPOTWELD_INLINE void zip(Floats& a, Floats& b) {
  const auto part = [even = a, odd = b](int i) {
    constexpr auto kLow = [](int k) { return k / 2 + k % 2 * kRegisterLanes; };
    constexpr auto kHigh = [](int k) { return (k + kRegisterLanes) / 2 + k % 2 * kRegisterLanes; };
    return i % 2 ? pick<kHigh>(even.part[i / 2], odd.part[i / 2])
                 : pick<kLow>(even.part[i / 2], odd.part[i / 2]);
  };
  a = Floats::from(part);
  b = Floats::from([&](int i) { return part(kRegisters + i); });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
