// Element types for the CPU kernels. Each struct describes how one dtype is stored: widen()
// converts a register of stored elements to floats, and narrow() rounds floats back.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "core/formats.hpp"
#include "simd/floats.hpp"
#include "spotweld/dtype.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

using HalfWordRegister = std::uint16_t __attribute__((vector_size(kRegisterLanes * 2)));

struct Float32 {
  using Element = float;
  using Register = FloatRegister;

  SPOTWELD_INLINE static FloatRegister widen(Register stored) { return stored; }
  SPOTWELD_INLINE static Register narrow(FloatRegister values) { return values; }
};

struct Float16 {
  using Element = std::uint16_t;
  using Register = HalfWordRegister;

  SPOTWELD_INLINE static FloatRegister widen(Register stored) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xFFFF, reinterpret_cast<__m256i>(stored));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(reinterpret_cast<__m128i>(stored));
#else
    FloatRegister values{};
    for (int lane = 0; lane < kRegisterLanes; ++lane) values[lane] = decode_f16(stored[lane]);
    return values;
#endif
  }

  SPOTWELD_INLINE static Register narrow(FloatRegister values) {
#if defined(__AVX512F__)
    return reinterpret_cast<Register>(
        _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return reinterpret_cast<Register>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
    Register stored{};
    for (int lane = 0; lane < kRegisterLanes; ++lane) stored[lane] = encode_f16(values[lane]);
    return stored;
#endif
  }
};

struct BFloat16 {
  using Element = std::uint16_t;
  using Register = HalfWordRegister;

  // These use intrinsics because g++ 12 would convert the two halves of the vector separately.
  SPOTWELD_INLINE static FloatRegister widen(Register stored) {
#if defined(__AVX512F__)
    const auto words = _mm512_maskz_cvtepu16_epi32(0xFFFF, reinterpret_cast<__m256i>(stored));
#elif defined(__AVX2__)
    const auto words = _mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(stored));
#else
    const auto words = __builtin_convertvector(stored, WordRegister);
#endif
    return reinterpret_cast<FloatRegister>(reinterpret_cast<WordRegister>(words) << 16);
  }

  /// Rounds as encode_bf16() does, but leaves each code in the upper half of its 32-bit lane.
  SPOTWELD_INLINE static WordRegister round(FloatRegister values) {
    const auto bits = reinterpret_cast<WordRegister>(values);
    // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
    return values != values ? kNanBits : bits + 0x7FFF + (bits >> 16 & 1);
  }

  SPOTWELD_INLINE static Register narrow(FloatRegister values) {
    return __builtin_convertvector(round(values) >> 16, Register);
  }
};

/// Narrows two registers to T, ready to be stored. For bfloat16, a single shuffle packs both.
template <class T>
SPOTWELD_INLINE auto narrow_two(FloatRegister first, FloatRegister second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    using Halves = std::uint16_t __attribute__((vector_size(sizeof(FloatRegister))));
    return pick<[](int lane) { return 2 * lane + 1; }>(reinterpret_cast<Halves>(T::round(first)),
                                                       reinterpret_cast<Halves>(T::round(second)));
  } else {
    struct {
      typename T::Register first, second;
    } both{T::narrow(first), T::narrow(second)};
    return both;
  }
}

/// A read-only type that loads the raw bits of a 16-bit float. Each lane's bits hold them as an
/// integer, for use as an index in look_up().
struct Code {
  using Element = std::uint16_t;
  using Register = HalfWordRegister;

  SPOTWELD_INLINE static FloatRegister widen(Register stored) {
    return reinterpret_cast<FloatRegister>(
        reinterpret_cast<WordRegister>(BFloat16::widen(stored)) >> 16);
  }
};

/// A read-only type that loads a bool as 0 for false, and as some nonzero float for true.
struct Flag {
  using Element = std::uint8_t;
  using Register = std::uint8_t __attribute__((vector_size(kRegisterLanes)));

  SPOTWELD_INLINE static FloatRegister widen(Register stored) {
#if defined(__AVX512F__)
    const auto words = _mm512_maskz_cvtepu8_epi32(0xFFFF, reinterpret_cast<__m128i>(stored));
#elif defined(__AVX2__)
    const auto words = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(reinterpret_cast<long long>(stored)));
#else
    const auto words = __builtin_convertvector(stored, WordRegister);
#endif
    return reinterpret_cast<FloatRegister>(reinterpret_cast<WordRegister>(words) << 23);
  }
};

/// Narrows each word to a byte. Every word must be below 256.
SPOTWELD_INLINE void low_bytes(const std::uint32_t (&words)[kLanes],
                               std::uint8_t (&bytes)[kLanes]) {
#if defined(__AVX512F__)
  for (int i = 0; i < kLanes; i += kRegisterLanes) {
    const __m128i part = _mm512_maskz_cvtepi32_epi8(0xFFFF, _mm512_loadu_si512(words + i));
    __builtin_memcpy(bytes + i, &part, sizeof part);
  }
#else
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) bytes[i] = words[i];
#endif
}

using DoubleRegister = double __attribute__((vector_size(sizeof(FloatRegister))));

struct DoubleRegisters {
  DoubleRegister low, high;
};

/// Converts a register of floats to two registers of doubles.
SPOTWELD_INLINE DoubleRegisters to_doubles(FloatRegister values) {
  using Doubles = double __attribute__((vector_size(sizeof(DoubleRegisters))));
  const Doubles all = __builtin_convertvector(values, Doubles);
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return DoubleRegisters{__builtin_shufflevector(all, all, kLane...),
                           __builtin_shufflevector(all, all, (kLane + kRegisterLanes / 2)...)};
  }
  (std::make_integer_sequence<int, kRegisterLanes / 2>{});
}

/// Calls `run.operator()<T>()` with the type above that stands for `dtype`.
template <class Run>
SPOTWELD_INLINE void with_dtype(DType dtype, Run run) {
  switch (dtype) {
    case DType::kFloat16: return run.template operator()<Float16>();
    case DType::kBFloat16: return run.template operator()<BFloat16>();
    default: return run.template operator()<Float32>();
  }
}

/// Rounds `values` to T, as storing and loading them would.
template <class T>
SPOTWELD_INLINE Floats round_to(const Floats& values) {
  return Floats::from([&](int i) { return T::widen(T::narrow(values.part[i])); });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
