// Copies an operand's rows from global memory to a stage of the portable matmuls' pipeline.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/matrix.hpp"
#include "gemm/sm80/tiles.hpp"
#include "gpu/cp_async.cuh"
#include "gpu/mma.cuh"
#include "gpu/rows/access.cuh"

namespace spotweld::gemm::sm80 {

using namespace gpu;

/// The byte offset of a pack in a stage. The swizzle spreads a column of packs over all the banks.
template <int kRowBytes>
__device__ __forceinline__ unsigned pack_offset(unsigned row, unsigned pack) {
  if constexpr (kRowBytes > 128) return row * kRowBytes + (pack ^ row % 8) * kPackBytes;
  return swizzled<kRowBytes>(row * kRowBytes + pack * kPackBytes);
}

/// A row order says which of the tile's rows goes in each row of a stage. It may only permute the
/// bits of the row number.
struct InOrder {
  __device__ static constexpr int source_of(int row) { return row; }
};

/// Loads kRows rows of T. A thread copies the same pack of every few rows. Rows past the operand's
/// end are left stale, which only affects outputs that are never stored.
template <TileConfig kTile, int kRows, class T, class RowOrder = InOrder>
class TileLoader {
 public:
  __device__ TileLoader(const Matrix& matrix, std::int64_t first_row, std::int64_t end_row)
      : tile_{matrix[first_row], matrix.stride_bytes},
        rows_(static_cast<int>(min(end_row - first_row, std::int64_t{kRows})) - own_row()),
        start_(static_cast<const std::byte*>(
            materialize(tile_[own_row()].data + own_pack() * kPackBytes))) {}

  __device__ bool is_aligned() const { return tile_.aligned_to(kPackBytes); }

  /// Issues part `part` of kParts of a k-tile's copies, with no branch. The operand must be
  /// aligned, and the k-tile whole.
  template <int kParts>
  __device__ __forceinline__ void copy(std::byte* smem, std::int64_t k_tile, int part) const {
    const std::byte* first = start_ + k_tile * kTile.k_bytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = RowOrder::source_of(pass * kRowsPerPass);
      if (pass * kParts / kPasses != part) continue;
      cp_async_16_if(row < rows_, destination(smem, pass), first + row * tile_.stride_bytes);
    }
  }

  /// Loads any k-tile of any layout, with zeros from column `k` on.
  __device__ __forceinline__ void gather(std::byte* smem, std::int64_t k_tile,
                                         std::int64_t k) const {
    const AnyPackCoord<T> where((k_tile * kPacksPerRow + own_pack()) * kPackSize<T>, k);
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int index = RowOrder::source_of(pass * kRowsPerPass);
      if (index >= rows_) continue;
      const Row row = tile_[own_row() + index];
      if (where.is_one_access(row, kPackBytes)) {
        cp_async_16(destination(smem, pass), row.as<T>() + where.column);
      } else {
        *destination(smem, pass) = load_pack<T>(row, where).bits;
      }
    }
  }

 private:
  static constexpr int kPacksPerRow = kTile.k_bytes / kPackBytes;
  static constexpr int kRowsPerPass = kTile.threads() / kPacksPerRow;
  static constexpr int kPasses = kRows / kRowsPerPass;
  static_assert(kRowsPerPass % 8 == 0 && kRows % kRowsPerPass == 0);

  __device__ static int own_row() { return RowOrder::source_of(threadIdx.x / kPacksPerRow); }
  __device__ static unsigned own_pack() { return threadIdx.x % kPacksPerRow; }
  __device__ static uint4* destination(std::byte* smem, int pass) {
    return reinterpret_cast<uint4*>(
        smem + pack_offset<kTile.k_bytes>(threadIdx.x / kPacksPerRow, own_pack()) +
        pass * kRowsPerPass * kTile.k_bytes);
  }

  Matrix tile_;
  int rows_;                ///< How many rows the tile has from this thread's first one on.
  const std::byte* start_;  ///< This thread's first pack, if the operand is aligned.
};

}  // namespace spotweld::gemm::sm80
