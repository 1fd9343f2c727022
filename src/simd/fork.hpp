// Makes parallel loops safe in a forked child.
//
// GNU OpenMP keeps a pool of workers for each thread that starts a parallel region. After fork(),
// the child's main thread still refers to its pool, but the workers are gone, so a parallel region
// would hang. Any new thread gets a new pool, so the main thread hands its regions to a new thread.
#pragma once

#include <functional>

namespace spotweld::simd {

/// True if the calling thread may have had a pool before a fork. The answer is conservative,
/// because OpenMP offers no way to ask.
bool lost_pool_in_fork();

/// Runs `task` on a thread that was started after the fork, and waits for it. Call this only if
/// lost_pool_in_fork(). That holds for one thread at most, so the function needs no lock.
void run_with_new_pool(const std::function<void()>& task);

}  // namespace spotweld::simd
