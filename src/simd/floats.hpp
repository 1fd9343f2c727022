// The CPU kernels' unit of work: 32 floats, in as many registers as the instruction set needs.
//
// The count is the same in every build, so sums associate the same way and all builds give the
// same bits. It is also a whole number of MXFP8 and NVFP4 blocks.
#pragma once

#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/common.hpp"
#include "simd/isa.hpp"

// The build names this namespace after its instruction set, which keeps the builds' symbols apart.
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

struct Floats {
  FloatRegister part[kRegisters];

  /// The floats whose register `i` is `make(i)`.
  template <class Make>
  SPOTWELD_INLINE static Floats from(Make make) {
    Floats result;
#pragma GCC unroll 8
    for (int i = 0; i < kRegisters; ++i) result.part[i] = make(i);
    return result;
  }

  SPOTWELD_INLINE static Floats all(float value) {
    return from([&](int) { return value - FloatRegister{}; });
  }

  SPOTWELD_INLINE float operator[](int lane) const {
    return part[lane / kRegisterLanes][lane % kRegisterLanes];
  }

  /// Zeroes the lanes from `count` on.
  SPOTWELD_INLINE Floats first(int count) const {
    if (count == kLanes) return *this;
    Floats result = *this;
    for (int lane = count; lane < kLanes; ++lane) {
      result.part[lane / kRegisterLanes][lane % kRegisterLanes] = 0;
    }
    return result;
  }

  SPOTWELD_INLINE float sum() const {
    float lanes[kLanes];
    __builtin_memcpy(lanes, part, sizeof lanes);
#pragma GCC unroll 5
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
    }
    return lanes[0];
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

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
