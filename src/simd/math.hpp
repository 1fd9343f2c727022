// Elementary functions of Floats. They use only operations that round identically in every build.
#pragma once

#include "core/formats.hpp"
#include "simd/floats.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Returns 2^a to within 2 ulp. The result is zero for a <= -126.5 and infinite for a >= 127.5.
SPOTWELD_INLINE Floats exp2(const Floats& a) {
  // A minimax polynomial for 2^f on [-1/2, 1/2], highest power first.
  static constexpr float kCoefficients[] = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                                            0.240222424F,   0.693147004F,   1.0F};
  // Adding this constant rounds to an integer n, and leaves n + 127 in the low mantissa bits.
  constexpr float kMagic = 0x1.8p23F + 127;
  return Floats::from([&](int i) {
    const FloatRegister exponent = lesser(splat(128), greater(splat(-127), a.part[i]));
    const FloatRegister rounded = exponent + kMagic;
    const FloatRegister fraction = exponent - (rounded - kMagic);
    FloatRegister power = splat(kCoefficients[0]);
#pragma GCC unroll 5
    for (int k = 1; k < 6; ++k) power = multiply_add(power, fraction, splat(kCoefficients[k]));
    return power * reinterpret_cast<FloatRegister>(reinterpret_cast<WordRegister>(rounded) << 23);
  });
}

/// Returns tanh(a), with a relative error that stays small near zero too.
SPOTWELD_INLINE Floats tanh(const Floats& a) {
  const Floats size = Floats::from([&](int i) { return greater(-a.part[i], a.part[i]); });
  const Floats decay = exp2(size * Floats::all(-2 * kLog2E));
  return Floats::from([&](int i) {
    // Near zero, 1 - decay would cancel. Five terms of Lambert's continued fraction serve there.
    const FloatRegister x = a.part[i], square = x * x;
    const auto is_large = size.part[i] >= 0.75F;
    const FloatRegister rise = x < 0 ? decay.part[i] - 1 : 1 - decay.part[i];
    return (is_large ? rise : x * (945 + square * (105 + square))) /
           (is_large ? 1 + decay.part[i] : 945 + square * (420 + square * 15));
  });
}

SPOTWELD_INLINE Floats reciprocal(const Floats& a) {
  return Floats::from([&](int i) { return 1 / a.part[i]; });
}

/// max(a, 0), or NaN if a is.
SPOTWELD_INLINE Floats positive_part(const Floats& a) {
  return Floats::from([&](int i) { return greater(splat(0), a.part[i]); });
}

/// min(|a|, limit), or `limit` if a is NaN.
SPOTWELD_INLINE Floats magnitude_up_to(const Floats& a, float limit) {
  return Floats::from([&](int i) {
    const auto size =
        reinterpret_cast<FloatRegister>(reinterpret_cast<WordRegister>(a.part[i]) & kMagnitudeMask);
    return lesser(size, splat(limit));
  });
}

/// The larger of the two, or `b` if either is NaN.
SPOTWELD_INLINE Floats greater(const Floats& a, const Floats& b) {
  return Floats::from([&](int i) { return greater(a.part[i], b.part[i]); });
}

/// The larger of the two, or NaN if either is.
SPOTWELD_INLINE Floats max_or_nan(const Floats& a, const Floats& b) {
  return Floats::from([&](int i) {
    // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
    return b.part[i] != b.part[i] ? b.part[i] : greater(b.part[i], a.part[i]);
  });
}

/// Returns the largest lane, or NaN if any lane is NaN.
SPOTWELD_INLINE float largest_lane(const Floats& a) {
  float largest = a[0];
  for (int lane = 1; lane < kLanes; ++lane) {
    if (a[lane] > largest || is_nan(a[lane])) largest = a[lane];
  }
  return largest;
}

/// Returns the largest lane in every lane. Unlike largest_lane(), it may overlook a NaN.
template <int kDistance = kLanes / 2>
SPOTWELD_INLINE Floats spread_largest(const Floats& a) {
  const Floats larger = Floats::from([&](int i) {
    constexpr auto kOpposite = [](int k) { return k ^ (kDistance % kRegisterLanes); };
    const FloatRegister other = a.part[i ^ (kDistance / kRegisterLanes)];
    return greater(a.part[i], pick<kOpposite>(other, other));
  });
  if constexpr (kDistance > 1) return spread_largest<kDistance / 2>(larger);
  return larger;
}

/// Returns a mask whose bit `i` is set if lane `i` is at least `threshold`.
SPOTWELD_INLINE std::uint32_t lanes_at_least(const Floats& a, float threshold) {
  std::uint32_t lanes = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kRegisters; ++i) {
#if defined(__AVX512F__)
    const std::uint32_t bits = _mm512_cmp_ps_mask(a.part[i], splat(threshold), _CMP_GE_OQ);
#elif defined(__AVX2__)
    const std::uint32_t bits =
        _mm256_movemask_ps(_mm256_cmp_ps(a.part[i], splat(threshold), _CMP_GE_OQ));
#else
    const auto set = (a.part[i] >= threshold) & WordRegister{1, 2, 4, 8};
    const std::uint32_t bits = set[0] | set[1] | set[2] | set[3];
#endif
    lanes |= bits << i * kRegisterLanes;
  }
  return lanes;
}

/// Returns `values` in the lanes where `a >= threshold`, and zero in the others.
SPOTWELD_INLINE Floats where_at_least(const Floats& a, float threshold, const Floats& values) {
  return Floats::from([&](int i) { return a.part[i] >= threshold ? values.part[i] : 0; });
}

/// Gathers from `table`. The bits of each lane of `indices` hold an integer index.
SPOTWELD_INLINE Floats look_up(const float* table, const Floats& indices) {
  return Floats::from([&](int i) {
    const auto at = reinterpret_cast<WordRegister>(indices.part[i]);
#if defined(__AVX512F__)
    return _mm512_mask_i32gather_ps(splat(0), 0xFFFF, reinterpret_cast<__m512i>(at), table,
                                    sizeof(float));
#else
    FloatRegister values{};
    for (int lane = 0; lane < kRegisterLanes; ++lane) values[lane] = table[at[lane]];
    return values;
#endif
  });
}

/// Builds a Floats whose lane `i` is `make(i)`, for scalar work that is not worth vectorizing.
template <class Make>
SPOTWELD_INLINE Floats lane_by_lane(Make make) {
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = make(i);
  return __builtin_bit_cast(Floats, lanes);
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
