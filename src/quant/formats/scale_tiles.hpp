// The swizzled layout of MXFP8 and NVFP4 scales, which Blackwell's block-scaled MMAs read.
//
// The scales of a matrix are cut into 512-byte tiles of 128 rows by 4 blocks, and the tiles are
// stored in row-major order. The scale of row t and block c is at
//
//   scale[t / 128][c / 4][t % 32][t % 128 / 32][c % 4]
//
// Each matrix of a batch is padded to whole tiles, and the padding is written as zeros.
#pragma once

#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

struct ScaleTiles {
  static constexpr int kRows = 128;
  static constexpr int kBlocks = 4;
  static constexpr int kBytes = kRows * kBlocks;

  std::int64_t rows = 0;    ///< Rows in one matrix.
  std::int64_t blocks = 0;  ///< Quantization blocks in one row.
  std::int64_t row_tiles = ceil_div(rows, kRows);
  std::int64_t column_tiles = ceil_div(blocks, kBlocks);

  /// A scale is at byte row_offset(row) + block_offset(block) of its matrix.
  SPOTWELD_INLINE std::int64_t row_offset(std::uint64_t row) const {
    const auto in_tile = static_cast<unsigned>(row % kRows);
    const auto tile = static_cast<std::int64_t>(row / kRows) * column_tiles;
    return tile * kBytes + (in_tile % 32 * 16 + in_tile / 32 * kBlocks);
  }

  template <class Index>
  SPOTWELD_INLINE static Index block_offset(Index block) {
    return block / kBlocks * kBytes + block % kBlocks;
  }

  /// True if `row` has padding to clear. The real rows divide the padding among themselves, which
  /// saves a memset: each takes the unused blocks at its own end, and the padding rows row + rows,
  /// row + 2 * rows and so on.
  SPOTWELD_INLINE bool has_padding(std::int64_t row) const {
    return blocks % kBlocks != 0 || row + rows < row_tiles * kRows;
  }

  /// Zeroes the padding that belongs to `row`. The work is split over `workers` threads, and the
  /// caller is number `worker`.
  SPOTWELD_INLINE void clear_padding(std::uint8_t* scales, std::int64_t row, int worker,
                                     int workers) const {
    for (std::int64_t first = blocks; row < row_tiles * kRows; row += rows, first = 0) {
      for (std::int64_t block = first + worker; block < column_tiles * kBlocks; block += workers) {
        scales[row_offset(row) + block_offset(block)] = 0;
      }
    }
  }
};

}  // namespace spotweld
