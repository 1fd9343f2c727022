// The rasterization order of a matmul's tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/fast_divmod.hpp"

namespace spotweld::gemm {

struct TileIndex {
  std::uint32_t row, column;
};

/// Tiles are computed in bands of a few rows of tiles, like GROUP_M in Triton's matmul, and each
/// band goes column by column. The tiles that run together then cover a roughly square area, and
/// share their operands in L2. Every other band runs backward, so that it starts on the weight rows
/// that the band before left in L2.
class TileOrder {
 public:
  TileOrder() = default;
  /// All three are counted in tiles, of which there must be fewer than 2^31.
  TileOrder(std::int64_t rows, std::int64_t columns, std::int64_t band_rows)
      : size_(static_cast<std::uint32_t>(rows * columns)),
        last_column_(static_cast<std::uint32_t>(columns - 1)),
        band_rows_(std::min(band_rows, rows)),
        band_tiles_(band_rows_.divisor() * columns),
        last_band_(static_cast<std::uint32_t>((rows - 1) / band_rows_.divisor())),
        last_band_rows_(rows - std::int64_t{last_band_} * band_rows_.divisor()) {}

  SPOTWELD_INLINE std::uint32_t size() const { return size_; }

  SPOTWELD_INLINE TileIndex operator[](std::uint32_t index) const {
    const auto [band, within] = band_tiles_(index);
    const auto [column, row] = band == last_band_ ? last_band_rows_(within) : band_rows_(within);
    return {band * band_rows_.divisor() + row, band % 2 == 0 ? column : last_column_ - column};
  }

 private:
  std::uint32_t size_ = 0;
  std::uint32_t last_column_ = 0;
  FastDivmod band_rows_, band_tiles_;
  std::uint32_t last_band_ = 0;
  FastDivmod last_band_rows_;
};

}  // namespace spotweld::gemm
