// Parallel loops over tasks, rows and segments of rows, for the CPU kernels.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "simd/threads.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// A range of `count` consecutive rows or columns.
struct Span {
  std::int64_t first;
  int count;

  SPOTWELD_INLINE std::int64_t end() const { return first + count; }
};

/// Returns the span of `max_count` that begins at `first`, cut short at `end`.
SPOTWELD_INLINE Span span_at(std::int64_t first, int max_count, std::int64_t end) {
  return {first, end - first < max_count ? static_cast<int>(end - first) : max_count};
}

/// Calls `run(task)` for each task from 0 to `tasks - 1`, in parallel. `total_elements` is the size
/// of the whole problem, which decides whether threads are worth waking.
template <class Run>
void for_each_task(std::int64_t tasks, std::int64_t total_elements, Run run) {
  for_each_range(tasks, total_elements, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t task = begin; task < end; ++task) run(task);
  });
}

/// Calls `run(index)` with the coordinates of each row, in parallel. One thread does a whole row,
/// so the result does not depend on the number of threads.
template <class Run>
void for_each_row(const RowGrid& grid, Run run) {
  for_each_task(grid.rows, grid.rows * grid.width,
                [&](std::int64_t row) { run(grid.locate(row)); });
}

/// The usual width of a segment, for operators whose rows can be divided among threads.
inline constexpr std::int64_t kSegmentColumns = 8192;

/// Cuts each row into segments of `columns`, and calls `run(index, begin, end)` for each segment,
/// in parallel.
template <class Run>
void for_each_segment(const RowGrid& grid, std::int64_t columns, Run run) {
  const std::int64_t segments_per_row = ceil_div(grid.width, columns);
  for_each_task(grid.rows * segments_per_row, grid.rows * grid.width, [&](std::int64_t task) {
    const std::int64_t begin = task % segments_per_row * columns;
    run(grid.locate(task / segments_per_row), begin,
        grid.width - begin < columns ? grid.width : begin + columns);
  });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
