// The arithmetic of FP8 quantization, shared by the CPU and the GPU so that both write the same
// bytes.
//
// A tensor is cut into blocks, and each block has one scale. A "code" is a stored FP8 value, and it
// stands for code * scale. Let amax be the largest magnitude in a block, and F the largest FP8
// value: 448 for E4M3FN, 240 for E4M3FNUZ and 57344 for E5M2. Each operation below is correctly
// rounded in FP32:
//
//   1. scale = max(max(min(amax, upper_bound), amax_floor) / F, scale_floor)
//   2. The scale is rounded up to a power of two if the scheme asks for that, as E8M0 scales always
//      do, and is then rounded to the scale dtype.
//   3. code = x / scale, using the stored scale, clamped to [-F, F] and rounded to nearest even.
//
// A static scale comes from the caller and skips steps 1 and 2. In step 3, a `reciprocal` scheme
// computes x * (1 / scale), which changes about one code in 2000. The special cases are:
//
//   - If the scale is 0, or so small that 1 / scale overflows, the codes are zeros.
//   - A NaN gets the NaN code. It is left out of amax, so the rest of its block is unaffected.
//   - A finite value beyond the range saturates to -F or F. A scale saturates in its dtype too.
//   - An infinity makes a dynamic scale non-finite, whatever upper_bound is, so the whole block
//     decodes to NaN. Under a static scale, an infinity saturates.
//   - A block with no values gets the scale of a block of zeros.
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

/// Converts four packed E4M3FN codes to the E4M3FNUZ codes of half their values. FNUZ's exponent
/// bias is one higher, so the bits stay the same, except that -0 becomes 0 and NaN becomes 0x80.
SPOTWELD_INLINE std::uint32_t e4m3fn_to_fnuz_x4(std::uint32_t codes) {
  constexpr std::uint32_t kSigns = 0x80808080;
  const std::uint32_t magnitudes = codes & ~kSigns;
  const std::uint32_t nan = (magnitudes + 0x01010101) & kSigns;
  const std::uint32_t not_zero = (magnitudes + ~kSigns) & kSigns;
  return (codes & not_zero) | nan | (magnitudes & ~((nan >> 7) * 0x7F));
}

/// Loads, stores and converts the scales of one dtype. A scale's code is its bit pattern.
/// Non-negative scales sort as their codes do, so an integer maximum finds the largest.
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

  /// Calls `run(pointer)` with the address of a block's scale, typed as an unsigned integer of the
  /// scale's width.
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

/// Computes a block's scale from its amax (steps 1 and 2 above). The rule is monotonic, so the
/// scale of a block is the largest of the scales of its pieces.
struct ScaleRule {
  ScaleType type;
  bool power_of_two = false;
  /// Follows Modular MAX, which rounds min(amax, upper_bound) to the scale dtype first. The bound
  /// then applies to an infinite amax too.
  bool rounds_amax = false;
  float fp8_max = 0;  ///< F above.
  float upper_bound = 0;
  float amax_floor = 0;
  float scale_floor = 0;
  float scale_ceiling = 0;  ///< Finite scales saturate here, within the range of `type`.

  SPOTWELD_INLINE std::uint32_t code_for(float amax) const {
    const float bounded = at_most(amax, upper_bound);
    if (rounds_amax) amax = type.decode(type.encode(bounded));
    float scale = at_least(rounds_amax ? amax : bounded, amax_floor) / fp8_max;
    scale = at_least(scale, scale_floor);
    if (power_of_two) scale = from_bits((bits_of(scale) + 0x7FFFFF) & kInfinityBits);
    return type.encode(amax == kInfinity ? amax : at_most(scale, scale_ceiling));
  }
};

/// Divides many values by one scale, as `x * shift / significand`. `shift` is the power of two that
/// brings the scale close to 1, so no intermediate result can overflow or underflow and change a
/// code.
struct Divisor {
  float shift;
  float significand;
  float inverse;  ///< 1 / significand, correctly rounded.

  /// If the scale is 0, is infinite or has a reciprocal that overflows, every finite value divides
  /// to 0. If the scale is NaN, every value divides to NaN.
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
  /// The correctly rounded reciprocal. For a value near 1, one Newton step gives it without the
  /// branches of __frcp_rn.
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
