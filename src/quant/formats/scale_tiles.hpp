// The layout of block scales that Blackwell's tensor cores read. A matrix's scales are cut into
// tiles of 128 rows by 4 blocks, each 512 bytes, and the tiles lie in row-major order. In a tile,
// row t and block c are at [t % 32][t / 32][c].
#pragma once

#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

struct ScaleTiles {
  static constexpr int kRows = 128;
  static constexpr int kBlocks = 4;
  static constexpr int kBytes = kRows * kBlocks;

  std::int64_t rows = 0;    ///< Of one matrix.
  std::int64_t blocks = 0;  ///< In a row.
  std::int64_t tiles_down = ceil_div(rows, kRows);
  std::int64_t tiles_across = ceil_div(blocks, kBlocks);

  /// A scale's byte is row_offset(row) + block_offset(block).
  SPOTWELD_INLINE std::int64_t row_offset(std::uint64_t row) const {
    const auto in_tile = static_cast<unsigned>(row % kRows);
    const auto tile = static_cast<std::int64_t>(row / kRows) * tiles_across;
    return tile * kBytes + (in_tile % 32 * 16 + in_tile / 32 * kBlocks);
  }

  template <class Index>
  SPOTWELD_INLINE static Index block_offset(Index block) {
    return block / kBlocks * kBytes + block % kBlocks;
  }

  /// A row's share of the padding is the end of its own last tile, and every `rows`-th row below.
  SPOTWELD_INLINE bool has_padding(std::int64_t row) const {
    return blocks % kBlocks != 0 || row + rows < tiles_down * kRows;
  }

  /// Zeroes that share. `workers` callers, numbered by `worker`, split the bytes between them.
  SPOTWELD_INLINE void clear_padding(std::uint8_t* scales, std::int64_t row, int worker,
                                     int workers) const {
    for (std::int64_t first = blocks; row < tiles_down * kRows; row += rows, first = 0) {
      for (std::int64_t block = first + worker; block < tiles_across * kBlocks; block += workers) {
        scales[row_offset(row) + block_offset(block)] = 0;
      }
    }
  }
};

}  // namespace spotweld
