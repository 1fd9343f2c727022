#pragma once

#include <cstdint>

#include "core/rows.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Below this many elements, waking the threads costs more than they save.
inline constexpr std::int64_t kParallelElements = 32768;

/// Calls `run(index)` for every row, on OpenMP's threads. A row is never split, so its result does
/// not depend on how many there are. `run` must not throw.
template <class Run>
void for_each_row(const RowGrid& grid, Run run) {
#pragma omp parallel for schedule(static) if (grid.rows * grid.width >= kParallelElements)
  for (std::int64_t row = 0; row < grid.rows; ++row) run(grid.locate(row));
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
