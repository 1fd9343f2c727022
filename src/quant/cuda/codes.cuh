// Converts one pack of values to FP8 or FP4 codes, and loads and stores those codes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/rows/access.cuh"
#include "quant/formats/fp8.hpp"

namespace spotweld::gpu {

/// The codes of one pack of T, held in one integer with the first code in the lowest bits.
template <class T, int kCodeBits = 8>
struct PackCodes {
  static constexpr int kBytes = kPackSize<T> * kCodeBits / 8;
  static constexpr int kCodesPerByte = 8 / kCodeBits;
  using Word = std::conditional_t<kBytes == 8, std::uint64_t,
                                  std::conditional_t<kBytes == 4, std::uint32_t, std::uint16_t>>;

  /// `encode_pair(first, second)` converts two values at once, as the cvt instructions do.
  template <class EncodePair>
  __device__ __forceinline__ static Word encode(const Values<T>& scaled, EncodePair encode_pair) {
    Word codes = 0;
#pragma unroll
    for (int i = 0; i < kPackSize<T>; i += 2) {
      codes |= static_cast<Word>(encode_pair(scaled[i], scaled[i + 1])) << (i * kCodeBits);
    }
    return codes;
  }

  /// Stores the codes at `where`, which must be inside the row.
  template <class Where>
  __device__ __forceinline__ static void store(const Row& row, const Where& where, Word codes) {
    const auto first = where.column / kCodesPerByte;
    if (where.is_one_access(row, kBytes)) {
      *reinterpret_cast<Word*>(row.data + first) = codes;
      return;
    }
    for (int i = 0; i * kCodesPerByte < where.count(); ++i) {
      row.as<std::uint8_t>()[(first + i) * row.step] = codes >> (8 * i);
    }
  }

  template <class Where>
  __device__ __forceinline__ static Word load(const Row& row, const Where& where) {
    const auto first = where.column / kCodesPerByte;
    if (where.is_one_access(row, kBytes)) return *reinterpret_cast<const Word*>(row.data + first);
    Word codes = 0;
    for (int i = 0; i * kCodesPerByte < where.count(); ++i) {
      codes |= Word{row.as<std::uint8_t>()[(first + i) * row.step]} << (8 * i);
    }
    return codes;
  }
};

/// Divides by a scale in five instructions per value. Given a correctly rounded reciprocal, one
/// correction by the exact remainder makes the quotient correctly rounded, so the codes match the
/// CPU's true division. `reciprocal` skips the correction.
template <int N>
__device__ __forceinline__ Floats<N> divide(const Floats<N>& values, const Divisor& divisor,
                                            bool reciprocal) {
  // Values are clamped to this bound, beyond every FP8 range, because an infinity would make the
  // remainder NaN.
  constexpr float kClampBound = 0x1p20F;
  const float correction = reciprocal ? 0.0F : divisor.inverse;
  return values.map([&](float value) {
    const float x = clamp_or_nan(value * divisor.shift, kClampBound);
    const float estimate = x * divisor.inverse;
    // The signs are arranged so that -0 stays -0.
    return fmaf(-fmaf(estimate, divisor.significand, -x), correction, estimate);
  });
}

/// 1 / scale as the sum of two floats, which divides a 16-bit value in two instructions.
///
/// The quotient may differ from divide()'s in its last bit, but gives the same E4M3 code. The sum
/// is too large by about 2^-41, and no quotient of an 11-bit significand lies that little below a
/// point where the code changes. Both parts are positive, so infinities and -0 pass through.
struct SplitReciprocal {
  float high, low;

  /// True for the scales at which neither part overflows or underflows.
  __device__ static bool takes(float scale) { return scale >= 0x1p-60F && scale <= 0x1p60F; }

  __device__ __forceinline__ static SplitReciprocal of(float scale) {
    const float estimate = reciprocal_approx(scale);
    const float high = estimate * (1 - 0x1p-21F);
    return {high, (fmaf(-scale, high, 1) + 0x1p-41F) * estimate};
  }

  /// Returns the E4M3 codes of a pack divided by the scale.
  template <class T>
  __device__ __forceinline__ std::uint64_t e4m3_codes(const Pack<T>& pack) const {
    const Floats<8> x = pack.widen();
    const Floats<8> scaled = fma(x, x.all(high), x * x.all(low));
    std::uint16_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = encode_e4m3_pair(scaled[2 * i], scaled[2 * i + 1]);
    // Written like this, the packing folds into the cvt instructions.
    std::uint64_t codes;
    asm("{ .reg .b32 a, b; mov.b32 a, {%1, %2}; mov.b32 b, {%3, %4}; mov.b64 %0, {a, b}; }"
        : "=l"(codes)
        : "h"(pairs[0]), "h"(pairs[1]), "h"(pairs[2]), "h"(pairs[3]));
    return codes;
  }
};

/// Divides `values` by the dynamic scale of their block, which `lanes` neighbouring lanes hold
/// between them. Each of those lanes also calls `store(code)` with the scale.
template <int N, class Store>
__device__ __forceinline__ Floats<N> divide_by_block_scale(const Floats<N>& values, int lanes,
                                                           const ScaleRule& rule, bool reciprocal,
                                                           Store store) {
  float amax = 0;
#pragma unroll
  for (const float value : values.data) amax = fmaxf(amax, fabsf(value));
  const std::uint32_t scale = rule.code_for(lane_max(amax, lanes));
  store(scale);
  return divide(values, Divisor::of(rule.type.decode(scale)), reciprocal);
}

/// Converts scaled values to `dtype`. E4M3FNUZ has no cvt instruction, so only the generic path
/// compiles it in.
template <class T, bool kWithFnuz = false>
__device__ __forceinline__ auto fp8_codes(const Values<T>& scaled, DType dtype) {
  using Codes = PackCodes<T>;
  if (kWithFnuz && dtype == DType::kFloat8E4M3Fnuz) {
    return Codes::encode(
        scaled, [](float a, float b) { return encode_e4m3fnuz(a) | encode_e4m3fnuz(b) << 8; });
  }
  if (dtype == DType::kFloat8E5M2) return Codes::encode(scaled, encode_e5m2_pair);
  return Codes::encode(scaled, encode_e4m3_pair);
}

}  // namespace spotweld::gpu
