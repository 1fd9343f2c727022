// The rules of the FP8 schemes, written once for every device. docs/fp8.md states them.
#pragma once

#include <cstdint>

#include "core/formats.hpp"
#include "core/rows.hpp"

namespace spotweld {

SPOTWELD_INLINE std::uint32_t encode_fp8(DType dtype, float value) {
  if (dtype == DType::kFloat8E4M3) return encode_e4m3(value);
  return dtype == DType::kFloat8E5M2 ? encode_e5m2(value) : encode_e4m3fnuz(value);
}

SPOTWELD_INLINE float decode_fp8(DType dtype, std::uint32_t code) {
  if (dtype == DType::kFloat8E4M3) return decode_e4m3(code);
  return dtype == DType::kFloat8E5M2 ? decode_e5m2(code) : decode_e4m3fnuz(code);
}

/// The E4M3FNUZ codes of half the values of four E4M3 codes. Only -0 and the NaNs change.
SPOTWELD_INLINE std::uint32_t halved_as_fnuz(std::uint32_t codes) {
  constexpr std::uint32_t kSigns = 0x80808080;
  const std::uint32_t bodies = codes & ~kSigns;
  const std::uint32_t nan = (bodies + 0x01010101) & kSigns;
  const std::uint32_t not_zero = (bodies + ~kSigns) & kSigns;
  return (codes & not_zero) | nan | (bodies & ~((nan >> 7) * 0x7F));
}

/// How scales are stored. A scale's code is its bits, which order as scales from 0 up do.
struct ScaleType {
  DType dtype = DType::kFloat32;

  SPOTWELD_INLINE std::uint32_t encode(float scale) const {
    if (dtype == DType::kFloat32) return bits_of(scale);
    if (dtype == DType::kBFloat16) return encode_bf16(scale);
    return dtype == DType::kFloat16 ? encode_f16(scale) : bits_of(magnitude(scale)) >> 23;
  }

  SPOTWELD_INLINE float decode(std::uint32_t code) const {
    if (dtype == DType::kFloat32) return from_bits(code);
    if (dtype == DType::kBFloat16) return decode_bf16(code);
    return dtype == DType::kFloat16 ? decode_f16(code) : decode_e8m0(code);
  }

  /// Calls `run(address)` with a pointer of the codes' width.
  template <class Run>
  SPOTWELD_INLINE auto at(const Row& scales, std::int64_t block, Run run) const {
    const std::int64_t index = block * scales.step;
    if (dtype == DType::kFloat32) return run(scales.as<std::uint32_t>() + index);
    if (dtype == DType::kFloat8E8M0) return run(scales.as<std::uint8_t>() + index);
    return run(scales.as<std::uint16_t>() + index);
  }

  SPOTWELD_INLINE std::uint32_t load(const Row& scales, std::int64_t block) const {
    return at(scales, block, [](const auto* code) { return std::uint32_t{*code}; });
  }

  SPOTWELD_INLINE void store(const Row& scales, std::int64_t block, std::uint32_t code) const {
    at(scales, block, [code](auto* target) { *target = code; });
  }
};

/// From a block's largest magnitude to its scale. A larger one never gives a smaller scale.
struct ScaleRule {
  ScaleType type;
  bool power_of_two = false;
  /// MAX's way: the bounded maximum is rounded to the scales' type, even if it was infinite.
  bool rounds_maximum = false;
  float largest_code = 0;
  float upper_bound = 0;
  float amax_floor = 0;
  float scale_floor = 0;
  float scale_ceiling = 0;  ///< The largest that `type` holds, so that finite values saturate.

  SPOTWELD_INLINE std::uint32_t code_for(float amax) const {
    const float bounded = at_most(amax, upper_bound);
    if (rounds_maximum) amax = type.decode(type.encode(bounded));
    float scale = at_least(rounds_maximum ? amax : bounded, amax_floor) / largest_code;
    scale = at_least(scale, scale_floor);
    if (power_of_two) scale = from_bits((bits_of(scale) + 0x7FFFFF) & kInfinityBits);
    return type.encode(amax == kInfinity ? amax : at_most(scale, scale_ceiling));
  }
};

/// Divides many values by one scale, as `x * shift / significand`. The shift is a power of two that
/// takes the scale to about 1, where no step can overflow or underflow and change a code.
struct Divisor {
  float shift;
  float significand;
  float inverse;  ///< Of the significand.

  /// A scale with no finite inverse other than 0 makes every finite value 0.
  SPOTWELD_INLINE static Divisor of(float scale) {
    constexpr std::uint32_t kOverflowingInverse = 0x00200000;  // 2^-128
    const std::uint32_t bits = bits_of(scale);
    const std::uint32_t exponent = bits_of(at_most(magnitude(scale), 0x1p126F)) & kInfinityBits;
    const float shift = from_bits(((254U << 23) - exponent) | (bits & ~kMagnitudeMask));
    const bool usable = is_finite(scale) && (bits & kMagnitudeMask) > kOverflowingInverse;
    const float significand = usable ? scale * shift : 1.0F;
    return {usable ? shift : is_nan(scale) ? scale : 0.0F, significand, reciprocal(significand)};
  }

 private:
  /// Correctly rounded. A value near 1 needs none of __frcp_rn's branches.
  SPOTWELD_INLINE static float reciprocal(float value) {
#ifdef __CUDA_ARCH__
    const float estimate = __fdividef(1.0F, value);
    return fmaf(estimate, fmaf(-value, estimate, 1.0F), estimate);
#else
    return 1 / value;
#endif
  }
};

}  // namespace spotweld
