// Operands whose rows a kernel addresses by a single row number.
#pragma once

#include <cstdint>

#include "core/rows.hpp"

namespace spotweld {

/// Rows that are a constant stride apart. The stride is zero for a single or broadcast row.
struct Matrix {
  Row first;
  std::int64_t stride_bytes = 0;

  SPOTWELD_INLINE Row operator[](std::int64_t index) const {
    Row row = first;
    row.data += index * stride_bytes;
    return row;
  }
  SPOTWELD_INLINE explicit operator bool() const { return first.present; }

  /// True if every row is contiguous and starts at a multiple of `bytes`.
  SPOTWELD_INLINE bool aligned_to(unsigned bytes) const {
    return first.aligned_to(bytes) && stride_bytes % bytes == 0;
  }
};

inline Matrix matrix_of(const TensorView& matrix) {
  const Rows rows = unmerged_rows(matrix);
  return {rows.first, rows.stride_bytes[0]};
}

/// Rows that may be unevenly spaced, so each row number is first located in a RowGrid.
struct GridRows {
  RowGrid grid = {};
  Rows rows;

  SPOTWELD_INLINE Row operator[](std::int64_t index) const { return rows[grid.locate(index)]; }
  SPOTWELD_INLINE explicit operator bool() const { return rows.first.present; }
};

}  // namespace spotweld
