#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "simd/threads.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Neighbouring rows or columns.
struct Span {
  std::int64_t first;
  int count;

  SPOTWELD_INLINE std::int64_t end() const { return first + count; }
};

/// Up to `most` from `first` on, as many as there are before `end`.
SPOTWELD_INLINE Span span_at(std::int64_t first, int most, std::int64_t end) {
  return {first, end - first < most ? static_cast<int>(end - first) : most};
}

/// Calls `run(task)` for every task below `tasks`, from any thread.
template <class Run>
void for_each_task(std::int64_t tasks, std::int64_t total_elements, Run run) {
  for_each_range(tasks, total_elements, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t task = begin; task < end; ++task) run(task);
  });
}

/// Calls `run(index)` for every row. A row is never split, so its result does not depend on how
/// many threads there are.
template <class Run>
void for_each_row(const RowGrid& grid, Run run) {
  for_each_task(grid.rows, grid.rows * grid.width,
                [&](std::int64_t row) { run(grid.locate(row)); });
}

/// What a task usually takes of a row that can be split.
inline constexpr std::int64_t kSegmentColumns = 8192;

/// Calls `run(index, begin, end)` for every segment of every row.
template <class Run>
void for_each_segment(const RowGrid& grid, std::int64_t columns, Run run) {
  const std::int64_t in_row = ceil_div(grid.width, columns);
  for_each_task(grid.rows * in_row, grid.rows * grid.width, [&](std::int64_t task) {
    const std::int64_t begin = task % in_row * columns;
    run(grid.locate(task / in_row), begin,
        grid.width - begin < columns ? grid.width : begin + columns);
  });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
