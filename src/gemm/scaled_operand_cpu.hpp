// A quantized operand of the CPU matmul, decoded a stretch at a time.
#pragma once

#include <cstdint>

#include "gemm/scaled_params.hpp"
#include "quant/codes_cpu.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// An operand of `blocked_matmul`: one expert's rows from `first_row` on, as code * scale in FP32.
class DecodedOperand {
 public:
  DecodedOperand(const ScaledMatrix& matrix, std::int64_t first_row, int expert)
      : matrix_(matrix), first_row_(first_row), expert_(expert) {}

  /// Lanes past the columns are zero.
  SPOTWELD_INLINE Floats load(std::int64_t row, Columns columns) const {
    const auto index = static_cast<std::uint32_t>(first_row_ + row);
    const Floats values = decode(matrix_.codes_of(index, expert_), columns);
    const Row scales = matrix_.scales_of(index, expert_);
    const auto first = static_cast<std::uint32_t>(columns.first);
    if (rest_of_block(first) < kLanes || columns.count < kLanes) {
      return values * scale_of_each(scales, columns);
    }
    return values * Floats::all(matrix_.scale(scales, first));
  }

  SPOTWELD_INLINE void prefetch(std::int64_t row, Columns columns) const {
    const Row codes = matrix_.codes_of(static_cast<std::uint32_t>(first_row_ + row), expert_);
    prefetch_lines<kLanes>(codes.data, holds_nibbles() ? columns.first / 2 : columns.first);
  }

 private:
  SPOTWELD_INLINE bool holds_nibbles() const { return matrix_.dtype() == DType::kFloat4E2M1x2; }

  /// How many columns from this one on share its scale.
  SPOTWELD_INLINE std::uint32_t rest_of_block(std::uint32_t column) const {
    return matrix_.block_columns.divisor() - matrix_.block_columns(column).remainder;
  }

  SPOTWELD_INLINE Floats decode(const Row& codes, Columns columns) const {
    if (holds_nibbles()) return decode_nibbles(codes, columns);
    float values[kLanes];
    with_fp8_format(matrix_.dtype(),
                    [&]<DType kDType> { load_codes<kDType>(codes, columns, 1, values); });
    return __builtin_bit_cast(Floats, values);
  }

  /// A stretch starts on an even column.
  __attribute__((noinline)) static Floats decode_nibbles(const Row& codes, Columns columns) {
    std::uint8_t bytes[kLanes];
    gather(codes, {columns.first / 2, ceil_div(columns.count, 2)}, bytes);
    float values[kLanes];
#pragma omp simd
    for (int i = 0; i < kLanes / 2; ++i) {
      values[2 * i] = decode_e2m1(bytes[i] & 0xF);
      values[2 * i + 1] = decode_e2m1(bytes[i] >> 4);
    }
    return __builtin_bit_cast(Floats, values);
  }

  /// Zero past the columns.
  __attribute__((noinline)) Floats scale_of_each(const Row& scales, Columns columns) const {
    float lanes[kLanes] = {};
    for (int lane = 0; lane < columns.count;) {
      const auto column = static_cast<std::uint32_t>(columns.first + lane);
      const float scale = matrix_.scale(scales, column);
      for (auto rest = rest_of_block(column); rest > 0 && lane < columns.count; --rest) {
        lanes[lane++] = scale;
      }
    }
    return __builtin_bit_cast(Floats, lanes);
  }

  const ScaledMatrix& matrix_;
  std::int64_t first_row_;
  int expert_;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
