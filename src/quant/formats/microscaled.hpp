// The rules of MXFP8 and NVFP4, written once for every device. Each step is a correctly rounded
// FP32 operation, so all devices give the same bytes.
#pragma once

#include <cstdint>

#include "core/common.hpp"
#include "core/formats.hpp"

namespace spotweld {

struct Mxfp8 {
  static constexpr int kBlock = 32;
  static constexpr int kCodeBits = 8;

  /// The block's maximum magnitude skips NaN, which has a code of its own.
  SPOTWELD_INLINE static float grow(float amax, float value) {
    return at_least(magnitude(value), amax);
  }

  /// The smallest power of two that brings `amax` within 448 = 1.75 * 2^8.
  SPOTWELD_INLINE static std::uint32_t scale_code(float amax, float /*global_scale*/) {
    constexpr std::uint32_t kCarryAbove175 = 0x1FFFFF;
    const std::uint32_t exponent = (bits_of(amax) + kCarryAbove175) >> 23;
    if (!is_finite(amax)) return kE8m0Nan;
    return exponent > 8 ? exponent - 8 : 0;
  }

  SPOTWELD_INLINE static std::uint32_t static_scale_code(std::uint32_t given, float /*amax*/) {
    return given;
  }

  SPOTWELD_INLINE static float multiplier(std::uint32_t scale, float /*global_scale*/) {
    return scale == kE8m0Nan ? 0.0F : decode_e8m0(254 - scale);
  }

  SPOTWELD_INLINE static std::uint32_t encode(float scaled) { return encode_e4m3(scaled); }

  /// Decodes the codes of one block, from the low bits of a word.
  class Decoder {
   public:
    SPOTWELD_INLINE Decoder(std::uint32_t scale, float /*global_scale*/)
        : scale_(decode_e8m0(scale)) {}
    SPOTWELD_INLINE float operator()(std::uint32_t code) const {
      return decode_e4m3(code) * scale_;
    }

   private:
    float scale_;
  };
};

struct Nvfp4 {
  static constexpr int kBlock = 16;
  static constexpr int kCodeBits = 4;

  /// E2M1 has no NaN, so NaN wins the maximum and shows in the scale. Its bits are the largest.
  SPOTWELD_INLINE static float grow(float amax, float value) {
    const std::uint32_t bits = bits_of(value) & kMagnitudeMask;
    return from_bits(bits > bits_of(amax) ? bits : bits_of(amax));
  }

  SPOTWELD_INLINE static std::uint32_t scale_code(float amax, float global_scale) {
    const std::uint32_t code = encode_e4m3(global_scale * (amax * (1.0F / 6)));
    if (!is_finite(amax)) return kE4m3Nan;
    return amax == 0 ? 0 : code;  // The usual global scale of a tensor of zeros is infinite.
  }

  SPOTWELD_INLINE static std::uint32_t static_scale_code(std::uint32_t given, float amax) {
    return is_nan(amax) ? kE4m3Nan : given;
  }

  /// Zero where the scale has no finite inverse, so that such a block's codes are zeros.
  SPOTWELD_INLINE static float multiplier(std::uint32_t scale, float global_scale) {
    const float inverse = 1 / (decode_e4m3(scale) * (1 / global_scale));
    return is_finite(inverse) ? inverse : 0.0F;
  }

  SPOTWELD_INLINE static std::uint32_t encode(float scaled) { return encode_e2m1(scaled); }

  /// code * scale / global_scale, rounded once. Every code is a power of two times 1 or 1.5, so two
  /// divisions serve a whole block.
  class Decoder {
   public:
    SPOTWELD_INLINE Decoder(std::uint32_t scale, float global_scale)
        : one_(decode_e4m3(scale) / global_scale),
          one_and_a_half_(1.5F * decode_e4m3(scale) / global_scale) {}

    SPOTWELD_INLINE float operator()(std::uint32_t code) const {
      constexpr std::uint32_t kHalfBit = 1 << 22;
      const std::uint32_t bits = bits_of(decode_e2m1(code));
      return from_bits(bits & ~kHalfBit) * ((bits & kHalfBit) != 0 ? one_and_a_half_ : one_);
    }

   private:
    float one_;
    float one_and_a_half_;
  };
};

}  // namespace spotweld
