// A quantized operand of the CPU matmul.
//
// The value of every code is a float16 times a power of two. So a few integer operations on 16-bit
// lanes, and the processor's own float16 conversion, are enough to decode it.
#pragma once

#include <cstdint>

#include "gemm/scaled_params.hpp"
#include "quant/cpu/codes_cpu.hpp"
#include "simd/access.hpp"
#include "simd/parallel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// The float16 that has a code's exponent and mantissa fields, or a NaN.
template <DType kDType>
SPOTWELD_INLINE std::uint16_t as_float16(std::uint8_t code) {
  constexpr std::uint16_t kNan = 0x7E00;
  if constexpr (kDType == DType::kFloat4E2M1x2) return (code & 8) << 12 | (code & 7) << 9;
  if constexpr (kDType == DType::kFloat8E5M2) return code << 8;
  const auto half = static_cast<std::uint16_t>(static_cast<std::int8_t>(code) << 7 & 0xBF80);
  if constexpr (kDType == DType::kFloat8E4M3Fnuz) return half == 0x8000 ? kNan : half;
  return (half & 0x7FFF) == kE4m3Nan << 7 ? kNan : half;
}

/// What the result of as_float16() must be multiplied by, because the exponent biases differ.
constexpr float float16_factor(DType dtype) {
  if (dtype == DType::kFloat8E4M3) return 0x1p8F;
  return dtype == DType::kFloat8E4M3Fnuz ? 0x1p7F : dtype == DType::kFloat8E5M2 ? 1 : 0x1p14F;
}

/// One expert's rows from `first_row` on, as code * scale in FP32. It is read as a PlainOperand is.
class DecodedOperand {
 public:
  using Type = Float32;
  using Element = float;
  static constexpr int kStoredBytes = 1;

  DecodedOperand(const ScaledMatrix& matrix, std::int64_t first_row, int expert)
      : stored{matrix.codes_of(first_row, expert), matrix.codes.stride_bytes},
        matrix_(matrix),
        first_row_(first_row),
        expert_(expert) {}

  SPOTWELD_INLINE std::int64_t byte_of(std::int64_t column) const {
    return matrix_.dtype() == DType::kFloat4E2M1x2 ? column / 2 : column;
  }

  __attribute__((noinline)) const float* read(std::int64_t index, Span slice, float* values) const {
    const Row codes = stored[index], scales = matrix_.scales_of(first_row_ + index, expert_);
    for (int i = 0; i < slice.count; i += kWidth) {
      decode(codes, scales, span_at(slice.first + i, kWidth, slice.end()), values + i);
    }
    if (slice.count % kLanes != 0) __builtin_memset(values + slice.count, 0, sizeof(Floats));
    return values;
  }

  const Matrix stored;

 private:
  /// This many columns are decoded at once, so that their format and each scale are looked up once.
  static constexpr int kWidth = 128;
  using Halves = std::uint16_t[kWidth + kRegisterLanes];

  SPOTWELD_INLINE void decode(const Row& codes, const Row& scales, Span slice,
                              float* values) const {
    Halves halves;
    __builtin_memset(halves + kWidth, 0, sizeof(HalfWordRegister));
    read_halves(codes, slice, halves);
    const float factor = float16_factor(codes.dtype);
    // A block's last vector may reach into the next block, which then overwrites those values.
    for (std::int64_t begin = 0, end = 0; begin < slice.count; begin = end) {
      const auto column = static_cast<std::uint32_t>(slice.first + begin);
      end += matrix_.block_columns.divisor() - matrix_.block_columns(column).remainder;
      const float scale = matrix_.scale(scales, column);
      for (std::int64_t k = begin; k < end && k < slice.count; k += kRegisterLanes) {
        HalfWordRegister some;
        __builtin_memcpy(&some, halves + k, sizeof some);
        const FloatRegister decoded = Float16::widen(some) * factor * scale;
        __builtin_memcpy(values + k, &decoded, sizeof decoded);
      }
    }
  }

  /// Reads the slice's codes as float16.
  SPOTWELD_INLINE static void read_halves(const Row& codes, Span slice, Halves& halves) {
    std::uint8_t staging[kWidth / kLanes][kLanes];
    if (codes.dtype == DType::kFloat4E2M1x2) {
      const Span pairs{slice.first / 2, ceil_div(slice.count, 2)};
      const std::uint8_t* bytes = contiguous<kWidth / 2>(codes, pairs, staging);
#pragma omp simd
      for (int i = 0; i < kWidth / 2; ++i) {
        halves[2 * i] = as_float16<DType::kFloat4E2M1x2>(bytes[i]);
        halves[2 * i + 1] = as_float16<DType::kFloat4E2M1x2>(bytes[i] >> 4);
      }
      return;
    }
    const std::uint8_t* bytes = contiguous<kWidth>(codes, slice, staging);
    with_fp8_format(codes.dtype, [&]<DType kDType> {
#pragma omp simd
      for (int i = 0; i < kWidth; ++i) halves[i] = as_float16<kDType>(bytes[i]);
    });
  }

  /// Returns some bytes of a row, contiguous and padded with zeros to kBytes. It copies them to
  /// `staging` only if it must.
  template <int kBytes>
  SPOTWELD_INLINE static const std::uint8_t* contiguous(const Row& codes, Span bytes,
                                                        std::uint8_t (*staging)[kLanes]) {
    if (codes.step == 1 && bytes.count == kBytes) return codes.as<std::uint8_t>() + bytes.first;
    __builtin_memset(staging, 0, kBytes);
    for (int i = 0; i < bytes.count; i += kLanes) {
      gather(codes, chunk_at(bytes.first + i, bytes.end()), staging[i / kLanes]);
    }
    return reinterpret_cast<const std::uint8_t*>(staging);
  }

  const ScaledMatrix& matrix_;
  std::int64_t first_row_;
  int expert_;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
