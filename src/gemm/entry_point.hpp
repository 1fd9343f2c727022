// What the matmuls' entry points share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "core/check.hpp"
#include "gemm/gemm_params.hpp"

namespace spotweld {

inline void check_activation(const Check& check, Activation activation) {
  if (activation <= Activation::kSilu) return;
  check.fail("activation", "kNone, kGelu, kTanhGelu or kSilu",
             std::to_string(static_cast<int>(activation)));
}

inline int longest_axis(const RowGrid& grid) {
  return static_cast<int>(std::ranges::max_element(grid.extent) - std::begin(grid.extent));
}

/// Leading dimensions that do not merge leave a batch of matrices, whose rows run along `axis`.
/// This calls `run(m, as_matrix)` for each, where `as_matrix(rows)` is that matrix of any operand.
template <class Run>
void for_each_matrix(const RowGrid& grid, int axis, Run run) {
  RowGrid batch = grid;
  batch.extent[axis] = 1;
  for (std::int64_t matrix = 0; matrix < grid.rows / grid.extent[axis]; ++matrix) {
    const RowIndex first = batch.locate(matrix);
    run(grid.extent[axis], [&](const Rows& rows) {
      return Matrix{rows[first], rows.stride_bytes[axis]};
    });
  }
}

}  // namespace spotweld
