// The arithmetic of MXFP8 and NVFP4, shared by the CPU and the GPU so that both write the same
// bytes.
//
// Let amax be the largest magnitude in a block, s the block's scale, and G the global scale of an
// NVFP4 tensor (quant/global_scale.hpp). Each operation is correctly rounded in FP32, in the order
// shown. Conversions round to nearest even, and saturate.
//
//                  MXFP8                              NVFP4
//   Block          32 values of a row                 16 values of a row
//   Code           E4M3, up to 448                    E2M1: 0, 0.5, 1, 1.5, 2, 3, 4, 6 and a sign
//   Scale s        E8M0: the smallest power of two    e4m3(G * (amax * (1 / 6)))
//                  >= max(amax / 448, 2^-127)
//   Code of x      e4m3(x / s)                        e2m1(x * (1 / (s * (1 / G))))
//   Value          code * s                           code * s / G
//   All zeros      Scale byte 0, zero codes           The same, and also if s rounds to 0
//   A NaN          Its code is 0x7F; amax skips it    Scale byte 0x7F, even with static scales
//   An infinity    Dynamic scale byte 0xFF            Dynamic scale byte 0x7F
//
// The scale bytes 0xFF (E8M0) and 0x7F (E4M3) are NaN, so such a block decodes to NaN. The MXFP8
// scale rounds up, where the OCP recipe rounds down, so that no finite value saturates. The last
// block of a row may be partial. NVFP4 packs two codes in a byte, with the even column in the low
// nibble. scale_tiles.hpp describes where the scales are stored.
//
// Mxfp8 and Nvfp4 have the same members, so that a kernel can take either as a template argument.
#pragma once

#include <cstdint>

#include "core/common.hpp"
#include "core/formats.hpp"

namespace spotweld {

struct Mxfp8 {
  static constexpr int kBlock = 32;
  static constexpr int kCodeBits = 8;

  /// Folds `value` into a running amax. It skips NaN, which has an E4M3 code of its own.
  SPOTWELD_INLINE static float update_amax(float amax, float value) {
    return at_least(magnitude(value), amax);
  }

  /// The smallest power of two that scales `amax` to at most 448 = 1.75 * 2^8. The addition carries
  /// into the exponent exactly when the significand is above 1.75.
  SPOTWELD_INLINE static std::uint32_t scale_code(float amax, float /*global_scale*/) {
    constexpr std::uint32_t kCarryAbove175 = 0x1FFFFF;
    const std::uint32_t exponent = (bits_of(amax) + kCarryAbove175) >> 23;
    if (!is_finite(amax)) return kE8m0Nan;
    return exponent > 8 ? exponent - 8 : 0;
  }

  /// The scale to store when the caller supplies one.
  SPOTWELD_INLINE static std::uint32_t static_scale_code(std::uint32_t given, float /*amax*/) {
    return given;
  }

  /// The factor that is applied to a block's values before encode().
  SPOTWELD_INLINE static float multiplier(std::uint32_t scale, float /*inverse_global_scale*/) {
    return scale == kE8m0Nan ? 0.0F : decode_e8m0(254 - scale);
  }

  SPOTWELD_INLINE static std::uint32_t encode(float scaled) { return encode_e4m3(scaled); }

  /// Decodes the codes of one block. Each call reads the low bits of its argument.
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

  /// Folds `value` into a running amax. E2M1 has no NaN, so a NaN must reach the scale. Comparing
  /// bit patterns makes it win the maximum.
  SPOTWELD_INLINE static float update_amax(float amax, float value) {
    const std::uint32_t bits = bits_of(value) & kMagnitudeMask;
    return from_bits(bits > bits_of(amax) ? bits : bits_of(amax));
  }

  SPOTWELD_INLINE static std::uint32_t scale_code(float amax, float global_scale) {
    const std::uint32_t code = encode_e4m3(global_scale * (amax * (1.0F / 6)));
    if (!is_finite(amax)) return kE4m3Nan;
    // A caller that computes G = 2688 / amax gets infinity for a tensor of zeros, and `code` is
    // then NaN.
    return amax == 0 ? 0 : code;
  }

  SPOTWELD_INLINE static std::uint32_t static_scale_code(std::uint32_t given, float amax) {
    return is_nan(amax) ? kE4m3Nan : given;
  }

  /// The factor that is applied to a block's values before encode(). It is 0 if the scale has no
  /// finite inverse, so that such a block gets zero codes.
  SPOTWELD_INLINE static float multiplier(std::uint32_t scale, float inverse_global_scale) {
    const float inverse = 1 / (decode_e4m3(scale) * inverse_global_scale);
    return is_finite(inverse) ? inverse : 0.0F;
  }

  SPOTWELD_INLINE static std::uint32_t encode(float scaled) { return encode_e2m1(scaled); }

  /// Computes code * scale / global_scale with a single rounding. Every E2M1 magnitude is 0, or a
  /// power of two times 1 or 1.5, so two divisions serve a whole block.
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
