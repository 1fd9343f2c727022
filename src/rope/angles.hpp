// The two sources of a token's cosines and sines: precomputed tables, and the token's coordinates
// in a video.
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

struct TokenCoord {
  std::uint32_t batch;
  std::uint32_t seq_index;  ///< The token's index within its sequence.
};

/// Tables of cos and sin, with one row per position and one column per pair.
struct AngleTables {
  Rows cos, sin;      ///< Indexed by table row and batch item.
  Rows position_ids;  ///< Indexed by batch item. If absent, token s uses table row s.
  std::int64_t rows = 0;

  SPOTWELD_INLINE std::int64_t row_of(TokenCoord token) const {
    if (!position_ids) return token.seq_index;
    return position_ids[RowIndex{token.batch, 0, 0}].index_at(token.seq_index);
  }

  /// Returns NaN for a row outside the tables, so that a bad position id is never dereferenced.
  SPOTWELD_INLINE Angle at(TokenCoord token, std::int64_t row, std::int64_t pair) const {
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

/// 3D RoPE, with angles computed on the fly. The tokens form a grid of frames, rows and columns.
/// The pairs of a head are divided among those three axes, in that order, and each axis has its own
/// frequencies.
struct VideoAngles {
  Frequencies frequencies;
  FastDivmod frames, height, width;
  std::int64_t first_pair[3];  ///< The first pair of each axis.
  double inverse_pairs[3];     ///< 1 / the number of pairs of each axis.

  SPOTWELD_INLINE Angle at(TokenCoord token, std::int64_t pair) const {
    const auto [frame_and_row, column] = width(token.seq_index);
    const auto [frame, row] = height(frame_and_row);
    const int axis = (pair >= first_pair[1]) + (pair >= first_pair[2]);
    const std::uint32_t position = axis == 0 ? frames(frame).remainder : axis == 1 ? row : column;
    const double angle = position * frequencies(pair - first_pair[axis], inverse_pairs[axis]);
    const auto amplitude = static_cast<float>(frequencies.amplitude);
    Angle unscaled;
#ifdef __CUDA_ARCH__
    // Only the range reduction needs FP64.
    const double revolutions = angle * Frequencies::kInverseTwoPi;
    sincospif(2 * static_cast<float>(revolutions - rint(revolutions)), &unscaled.sin,
              &unscaled.cos);
#else
    unscaled = {static_cast<float>(__builtin_cos(angle)), static_cast<float>(__builtin_sin(angle))};
#endif
    return {amplitude * unscaled.cos, amplitude * unscaled.sin};
  }
};

/// One token's angles, indexed by pair, from whichever source the call has.
class TokenAngles {
 public:
  /// Loads the token's position id, so a kernel must construct this after pdl_wait().
  SPOTWELD_INLINE TokenAngles(const AngleTables& tables, const VideoAngles& video, TokenCoord token)
      : tables_(tables), video_(video), token_(token), row_(tables.row_of(token)) {}

  SPOTWELD_INLINE Angle operator[](std::int64_t pair) const {
    return tables_.cos ? tables_.at(token_, row_, pair) : video_.at(token_, pair);
  }

 private:
  const AngleTables& tables_;
  const VideoAngles& video_;
  TokenCoord token_;
  std::int64_t row_;
};

}  // namespace spotweld
