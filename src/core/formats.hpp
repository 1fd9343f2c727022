// Scalar conversions between FP32 and the narrow formats: BF16, FP16, FP8, FP4 and E8M0. A "code"
// is a value's bit pattern in a narrow format. Encoders round to nearest, ties to even, and give
// the same codes as NVIDIA's conversion instructions, NaN included.
//
// These functions use selects and no branches, so a CPU loop over them vectorizes.
#pragma once

#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#endif

#include "core/common.hpp"

namespace spotweld {

inline constexpr std::uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr std::uint32_t kInfinityBits = 0x7F800000;
inline constexpr std::uint32_t kNanBits = 0x7FFFFFFF;
inline constexpr std::uint32_t kE4m3Nan = 0x7F;
inline constexpr std::uint32_t kE4m3FnuzNan = 0x80;
inline constexpr std::uint32_t kE5m2Nan = 0x7F;
inline constexpr std::uint32_t kE8m0Nan = 0xFF;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

SPOTWELD_INLINE std::uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return __builtin_bit_cast(std::uint32_t, value);
#endif
}

SPOTWELD_INLINE float from_bits(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

SPOTWELD_INLINE float magnitude(float value) { return __builtin_fabsf(value); }
SPOTWELD_INLINE bool is_nan(float value) { return bits_of(magnitude(value)) > kInfinityBits; }
SPOTWELD_INLINE bool is_finite(float value) { return bits_of(magnitude(value)) < kInfinityBits; }

/// The smaller of the two, or `limit` if `value` is NaN.
SPOTWELD_INLINE float at_most(float value, float limit) {
#ifdef __CUDA_ARCH__
  return fminf(value, limit);
#else
  return value < limit ? value : limit;
#endif
}

/// The larger of the two, or `limit` if `value` is NaN.
SPOTWELD_INLINE float at_least(float value, float limit) {
#ifdef __CUDA_ARCH__
  return fmaxf(value, limit);
#else
  return value > limit ? value : limit;
#endif
}

/// Clamps `value` to [0, 1]. NaN becomes 0.
SPOTWELD_INLINE float unit_clamp(float value) {
#ifdef __CUDA_ARCH__
  return __saturatef(value);
#else
  return at_most(at_least(value, 0), 1);
#endif
}

/// Returns a * b + c for a product that is exact. Fusing then cannot change the result, so each
/// back end uses whichever form is faster.
SPOTWELD_INLINE float exact_product_plus(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

/// Returns 2^exponent. The result must be a normal float.
SPOTWELD_INLINE float power_of_two(int exponent) {
  return from_bits(static_cast<std::uint32_t>(exponent + 127) << 23);
}

/// Converts the finite, non-negative values of a format that has subnormals and fewer exponent bits
/// than FP32. Callers deal with the sign, saturation and NaN.
template <int kMantissaBits, int kBias>
struct Minifloat {
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr int kSubnormalExponent = 1 - kBias - kMantissaBits;
  static constexpr std::uint32_t kRebias = std::uint32_t{127 - kBias} << kMantissaBits;

  SPOTWELD_INLINE static std::uint32_t encode(float value) {
    const std::uint32_t bits = bits_of(value);
    const std::uint32_t rounding_bias = (1U << (kDroppedBits - 1)) - 1 + (bits >> kDroppedBits & 1);
    const std::uint32_t normal = ((bits + rounding_bias) >> kDroppedBits) - kRebias;
    // One ulp of `value + magic` equals the format's smallest subnormal, so the addition rounds.
    const float magic = power_of_two(kSubnormalExponent + 23);
    const std::uint32_t subnormal = bits_of(value + magic) - bits_of(magic);
    return value < power_of_two(1 - kBias) ? subnormal : normal;
  }

  SPOTWELD_INLINE static float decode(std::uint32_t code) {
    const float normal = from_bits((code + kRebias) << kDroppedBits);
    const auto steps = static_cast<float>(static_cast<int>(code));
    return code < (1U << kMantissaBits) ? steps * power_of_two(kSubnormalExponent) : normal;
  }
};

SPOTWELD_INLINE std::uint32_t encode_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const std::uint32_t bits = bits_of(value);
  return is_nan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

SPOTWELD_INLINE float decode_bf16(std::uint32_t code) { return from_bits(code << 16); }

SPOTWELD_INLINE std::uint32_t encode_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  // Clamping to 65536 makes an overflow encode as infinity, the code after the largest finite one.
  const std::uint32_t code = Minifloat<10, 15>::encode(at_most(magnitude(value), 65536.0F));
  return is_nan(value) ? 0x7FFF : code | (bits_of(value) >> 16 & 0x8000);
#endif
}

SPOTWELD_INLINE float decode_f16(std::uint32_t code) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(code));
#else
  const std::uint32_t body = code & 0x7FFF;
  const std::uint32_t finite = bits_of(Minifloat<10, 15>::decode(body));
  return from_bits((body >= 0x7C00 ? kInfinityBits | body << 13 : finite) | (code & 0x8000) << 16);
#endif
}

/// Saturates at ±448.
SPOTWELD_INLINE std::uint32_t encode_e4m3(float value) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
#else
  const std::uint32_t code = Minifloat<3, 7>::encode(at_most(magnitude(value), 448.0F));
  return is_nan(value) ? kE4m3Nan : code | (bits_of(value) >> 24 & 0x80);
#endif
}

SPOTWELD_INLINE float decode_e4m3(std::uint32_t code) {
#if __CUDA_ARCH__ >= 890
  return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
#else
  const std::uint32_t body = code & 0x7F;
  const std::uint32_t finite = bits_of(Minifloat<3, 7>::decode(body));
  return from_bits(body == kE4m3Nan ? kNanBits : finite | (code & 0x80) << 24);
#endif
}

/// Saturates at ±240. This format has no -0, and uses that code for NaN.
SPOTWELD_INLINE std::uint32_t encode_e4m3fnuz(float value) {
  const std::uint32_t code = Minifloat<3, 8>::encode(at_most(magnitude(value), 240.0F));
  const std::uint32_t sign = code == 0 ? 0 : bits_of(value) >> 24 & 0x80;
  return is_nan(value) ? kE4m3FnuzNan : code | sign;
}

SPOTWELD_INLINE float decode_e4m3fnuz(std::uint32_t code) {
  const std::uint32_t finite = bits_of(Minifloat<3, 8>::decode(code & 0x7F));
  return from_bits((code & 0xFF) == kE4m3FnuzNan ? kNanBits : finite | (code & 0x80) << 24);
}

/// Saturates at ±57344. An infinity saturates too.
SPOTWELD_INLINE std::uint32_t encode_e5m2(float value) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2);
#else
  const std::uint32_t code = Minifloat<2, 15>::encode(at_most(magnitude(value), 57344.0F));
  return is_nan(value) ? kE5m2Nan : code | (bits_of(value) >> 24 & 0x80);
#endif
}

SPOTWELD_INLINE float decode_e5m2(std::uint32_t code) { return decode_f16((code & 0xFF) << 8); }

/// Saturates at ±6. The format has no NaN, so NaN encodes as +6.
SPOTWELD_INLINE std::uint32_t encode_e2m1(float value) {
  // Codes 0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6. As a function of v, the code is piecewise
  // linear: it rises by 4 over [0, 2], by 2 over [2, 4] and by 1 over [4, 6]. The three ramps are
  // added to 2^23, where one ulp is 1. At most one of them is fractional, so the sum rounds only
  // once. On a GPU these multiply-adds are twice as fast as a chain of comparisons.
  const float v = at_most(magnitude(value), 6);
  float code = 8388608.0F;
  code = exact_product_plus(unit_clamp(0.5F * v), 4, code);
  code = exact_product_plus(unit_clamp(exact_product_plus(v, 0.5F, -1)), 2, code);
  code += unit_clamp(exact_product_plus(v, 0.5F, -2));
#ifdef __CUDA_ARCH__
  // NaN needs no test here: callers pass a product, and a GPU's NaN products have no sign bit.
  const std::uint32_t sign = bits_of(value) >> 28 & 8;
#else
  const std::uint32_t sign = is_nan(value) ? 0 : bits_of(value) >> 28 & 8;
#endif
  return (bits_of(code) & 7) | sign;
}

SPOTWELD_INLINE float decode_e2m1(std::uint32_t code) {
#ifdef __CUDA_ARCH__
  // Place the code in FP32's lowest exponents and scale it up. Subnormals are free on a GPU.
  return from_bits((code & 7) << 22 | (code & 8) << 28) * power_of_two(126);
#else
  return from_bits(bits_of(Minifloat<1, 1>::decode(code & 7)) | (code & 8) << 28);
#endif
}

SPOTWELD_INLINE float decode_e8m0(std::uint32_t code) {
  constexpr std::uint32_t kSmallestBits = 0x00400000;  // 2^-127 is subnormal in FP32.
  const std::uint32_t finite = code == 0 ? kSmallestBits : code << 23;
  return from_bits(code == kE8m0Nan ? kNanBits : finite);
}

}  // namespace spotweld
