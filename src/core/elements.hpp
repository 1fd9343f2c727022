// Single elements of a row of any float dtype, for steps that are too small to be worth a template.
#pragma once

#include <cstdint>

#include "core/formats.hpp"
#include "core/rows.hpp"

namespace spotweld {

SPOTWELD_INLINE float value_at(const Row& row, std::int64_t column) {
  if (row.dtype == DType::kFloat32) return row.as<float>()[column * row.step];
  const std::uint16_t code = row.as<std::uint16_t>()[column * row.step];
  return row.dtype == DType::kBFloat16 ? decode_bf16(code) : decode_f16(code);
}

SPOTWELD_INLINE void set_value(const Row& row, std::int64_t column, float value) {
  if (row.dtype == DType::kFloat32) return void(row.as<float>()[column * row.step] = value);
  row.as<std::uint16_t>()[column * row.step] =
      row.dtype == DType::kBFloat16 ? encode_bf16(value) : encode_f16(value);
}

/// What set_value() would leave in a row of this dtype.
SPOTWELD_INLINE float rounded_to(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  return dtype == DType::kBFloat16 ? decode_bf16(encode_bf16(value))
                                   : decode_f16(encode_f16(value));
}

}  // namespace spotweld
