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

/// Leading dimensions that do not merge leave a stack of matrices, whose rows run along `axis`.
/// Calls `run(m, take)` for each, where `take(rows)` gives that Matrix of any operand.
template <class Run>
void for_each_matrix(const RowGrid& grid, int axis, Run run) {
  RowGrid stack = grid;
  stack.extent[axis] = 1;
  for (std::int64_t matrix = 0; matrix < grid.rows / grid.extent[axis]; ++matrix) {
    const RowIndex first = stack.locate(matrix);
    run(grid.extent[axis], [&](const Rows& rows) {
      return Matrix{rows[first], rows.stride_bytes[axis]};
    });
  }
}

}  // namespace spotweld
