// Where a token's cosines and sines come from: tables, or its place in a video.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/fast_divmod.hpp"
#include "core/formats.hpp"
#include "core/rows.hpp"
#include "rope/frequencies.hpp"

namespace spotweld {

struct Angle {
  float cos;
  float sin;
};

struct Token {
  std::uint32_t batch;
  std::uint32_t place;  ///< In its sequence.
};

struct AngleTables {
  Rows cos, sin;      ///< By row and batch item.
  Rows position_ids;  ///< By batch item.
  std::int64_t rows = 0;

  SPOTWELD_INLINE std::int64_t row_of(Token token) const {
    if (!position_ids) return token.place;
    return position_ids[RowIndex{token.batch, 0, 0}].index_at(token.place);
  }

  /// NaN for a row outside the tables.
  SPOTWELD_INLINE Angle at(Token token, std::int64_t row, std::int64_t pair) const {
    if (row < 0 || row >= rows) return {from_bits(kNanBits), from_bits(kNanBits)};
    const RowIndex index{row, token.batch, 0};
    const Row cosines = cos[index];
    const Row sines = sin[index];
    if (cosines.dtype == DType::kFloat32) {
      return {cosines.as<float>()[pair * cosines.step], sines.as<float>()[pair * sines.step]};
    }
    const std::uint32_t cos_code = cosines.as<std::uint16_t>()[pair * cosines.step];
    const std::uint32_t sin_code = sines.as<std::uint16_t>()[pair * sines.step];
    if (cosines.dtype == DType::kFloat16) return {decode_f16(cos_code), decode_f16(sin_code)};
    return {decode_bf16(cos_code), decode_bf16(sin_code)};
  }
};

/// Tokens lie in a grid of frames, rows and columns. The pairs belong to those axes in that order,
/// and each axis has frequencies of its own.
struct VideoAngles {
  Frequencies frequencies;
  FastDivmod frames, height, width;
  std::int64_t first_pair[3];
  double inverse_pairs[3];

  SPOTWELD_INLINE Angle at(Token token, std::int64_t pair) const {
    const auto [line, column] = width(token.place);
    const auto [frame, row] = height(line);
    const int axis = (pair >= first_pair[1]) + (pair >= first_pair[2]);
    const std::uint32_t position = axis == 0 ? frames(frame).remainder : axis == 1 ? row : column;
    const double angle = position * frequencies(pair - first_pair[axis], inverse_pairs[axis]);
    const auto amplitude = static_cast<float>(frequencies.amplitude);
    Angle unit;
#ifdef __CUDA_ARCH__
    // Only removing the whole turns needs FP64.
    const double turns = angle * Frequencies::kTurnsInRadian;
    sincospif(2 * static_cast<float>(turns - rint(turns)), &unit.sin, &unit.cos);
#else
    unit = {static_cast<float>(__builtin_cos(angle)), static_cast<float>(__builtin_sin(angle))};
#endif
    return {amplitude * unit.cos, amplitude * unit.sin};
  }
};

/// One token's angles, from whichever source a call has.
class TokenAngles {
 public:
  /// This reads the token's position id.
  SPOTWELD_INLINE TokenAngles(const AngleTables& tables, const VideoAngles& video, Token token)
      : tables_(tables), video_(video), token_(token), row_(tables.row_of(token)) {}

  SPOTWELD_INLINE Angle operator[](std::int64_t pair) const {
    return tables_.cos ? tables_.at(token_, row_, pair) : video_.at(token_, pair);
  }

 private:
  const AngleTables& tables_;
  const VideoAngles& video_;
  Token token_;
  std::int64_t row_;
};

}  // namespace spotweld
