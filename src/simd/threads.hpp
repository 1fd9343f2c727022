// The CPU back end's threads. Every parallel loop in the library goes through for_each_range(),
// which is safe to call in a forked child.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/common.hpp"

namespace spotweld::simd {

/// The number of threads that a parallel loop of the calling thread uses. No result may depend on
/// it.
int thread_count();

/// A type-erased reference to a callable that runs the tasks from `begin` up to `end`.
struct RangeFunction {
  const void* closure;
  void (*call)(const void* closure, std::int64_t begin, std::int64_t end);
};

/// The out-of-line part of for_each_range().
void run_tasks(std::int64_t tasks, std::int64_t total_elements, RangeFunction run);

/// Divides the tasks into one contiguous range for each thread, which calls `run(begin, end)`. If
/// `total_elements` is small, the calling thread runs them all. An exception from `run` reaches the
/// caller.
template <class Run>
SPOTWELD_INLINE void for_each_range(std::int64_t tasks, std::int64_t total_elements, Run run) {
  const auto call = [](const void* closure, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Run*>(closure))(begin, end);
  };
  run_tasks(tasks, total_elements, {&run, call});
}

/// A kernel that streams its operands through L2 uses only this much of the workspace.
inline constexpr std::size_t kWorkspaceBytes = std::size_t{512} * 1024;
/// A matmul uses all of it, because larger tiles pack their operands less often.
inline constexpr std::size_t kWholeWorkspaceBytes = 2 * kWorkspaceBytes;
inline constexpr std::size_t kWorkspaceAlignment = 64;

/// Returns kWholeWorkspaceBytes of memory that belong to the calling thread, for buffers that would
/// overflow a 128 KB stack. The memory is allocated on first use and freed when the thread ends.
void* thread_workspace();

}  // namespace spotweld::simd
