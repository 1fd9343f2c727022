// Reads and writes single elements of a float32, float16 or bfloat16 row whose dtype is known only
// at run time. This suits work that is too small to be worth a template instantiation for each
// dtype.
#pragma once

#include <cstdint>

#include "core/formats.hpp"
#include "core/rows.hpp"

namespace spotweld {

/// Reads one element as a float. The function avoids branching on the dtype, because on a GPU a
/// branch would keep the loads that follow from being issued early.
SPOTWELD_INLINE float value_at(const Row& row, std::int64_t column) {
  const bool is_float32 = row.dtype == DType::kFloat32;
  const std::byte* at = row.data + column * row.step * (is_float32 ? 4 : 2);
  std::uint16_t low = 0, high = 0;
  __builtin_memcpy(&low, __builtin_assume_aligned(at, 2), 2);
  __builtin_memcpy(&high, __builtin_assume_aligned(at + (is_float32 ? 2 : 0), 2), 2);
  const float as_half = decode_f16(high);
  const float as_float = from_bits(std::uint32_t{high} << 16 | (is_float32 ? low : 0));
  return row.dtype == DType::kFloat16 ? as_half : as_float;
}

SPOTWELD_INLINE void set_value(const Row& row, std::int64_t column, float value) {
  if (row.dtype == DType::kFloat32) return void(row.as<float>()[column * row.step] = value);
  row.as<std::uint16_t>()[column * row.step] =
      row.dtype == DType::kBFloat16 ? encode_bf16(value) : encode_f16(value);
}

/// Rounds `value` to `dtype`, as storing it with set_value() and reading it back would.
SPOTWELD_INLINE float rounded_to(DType dtype, float value) {
  const float as_bf16 = decode_bf16(encode_bf16(value)), as_f16 = decode_f16(encode_f16(value));
  return dtype == DType::kFloat32 ? value : dtype == DType::kBFloat16 ? as_bf16 : as_f16;
}

}  // namespace spotweld
