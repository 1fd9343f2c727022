// Two-dimensional operands, as kernels address them.
#pragma once

#include <cstdint>

#include "core/rows.hpp"

namespace spotweld {

/// Evenly spaced rows. The stride is zero if there is one row, or if one is broadcast.
struct Matrix {
  Row first;
  std::int64_t stride_bytes = 0;

  SPOTWELD_INLINE Row operator[](std::int64_t index) const {
    Row row = first;
    row.data += index * stride_bytes;
    return row;
  }
  SPOTWELD_INLINE explicit operator bool() const { return first.present; }

  /// Every row is contiguous, and starts on a multiple of `bytes`.
  SPOTWELD_INLINE bool aligned_to(unsigned bytes) const {
    return first.aligned_to(bytes) && stride_bytes % bytes == 0;
  }
};

inline Matrix matrix_of(const TensorView& matrix) {
  const Rows rows = unmerged_rows(matrix);
  return {rows.first, rows.stride_bytes[0]};
}

/// Rows that need not be evenly spaced.
struct GridRows {
  RowGrid grid = {};
  Rows rows;

  SPOTWELD_INLINE Row operator[](std::int64_t index) const { return rows[grid.locate(index)]; }
  SPOTWELD_INLINE explicit operator bool() const { return rows.first.present; }
};

}  // namespace spotweld
