#pragma once

#include <omp.h>

#include <cstdint>

#include "core/rows.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Below this many elements, waking the threads costs more than they save.
inline constexpr std::int64_t kParallelElements = 32768;

/// How many threads share the tasks. No result may depend on it.
SPOTWELD_INLINE int thread_count() { return omp_get_max_threads(); }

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

/// Calls `run(task)` for every task below `tasks`, on OpenMP's threads. `run` must not throw.
template <class Run>
void for_each_task(std::int64_t tasks, std::int64_t total_elements, Run run) {
#pragma omp parallel for schedule(static) if (tasks > 1 && total_elements >= kParallelElements)
  for (std::int64_t task = 0; task < tasks; ++task) run(task);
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
