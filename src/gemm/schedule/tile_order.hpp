#pragma once

#include <algorithm>
#include <cstdint>

#include "core/fast_divmod.hpp"

namespace spotweld::gemm {

struct TileIndex {
  std::uint32_t row, column;
};

/// The order in which an output's tiles are computed: in bands of rows, each a column at a time.
/// The tiles that run together then cover a squarish area, and share their operands in L2. Every
/// other band goes backward, to start on the weight rows that the one before it left there.
class TileOrder {
 public:
  TileOrder() = default;
  /// There are fewer than 2^31 tiles.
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
