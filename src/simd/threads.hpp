// The CPU's threads. Every parallel loop of the library goes through for_each_range.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/common.hpp"

namespace spotweld::simd {

/// How many threads share the calling thread's tasks. No result may depend on it.
int thread_count();

/// Work on the tasks from `begin` up to `end`, with its type erased.
struct RangeFunction {
  const void* closure;
  void (*call)(const void* closure, std::int64_t begin, std::int64_t end);
};

void share_tasks(std::int64_t tasks, std::int64_t total_elements, RangeFunction run);

/// Cuts the tasks into a range for each thread, and calls `run(begin, end)` there. With few
/// elements in all, the calling thread does everything. If `run` throws, so does this.
template <class Run>
SPOTWELD_INLINE void for_each_range(std::int64_t tasks, std::int64_t total_elements, Run run) {
  const auto call = [](const void* closure, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Run*>(closure))(begin, end);
  };
  share_tasks(tasks, total_elements, {&run, call});
}

inline constexpr std::size_t kWorkspaceBytes = std::size_t{148} * 1024;
inline constexpr std::size_t kWorkspaceAlignment = 64;

/// The calling thread's own memory, for what would overflow a stack of 128 KB. It is allocated when
/// the thread first asks, and freed when the thread ends.
void* thread_workspace();

}  // namespace spotweld::simd
