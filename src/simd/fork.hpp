// Parallel loops in a forked child.
//
// GNU OpenMP keeps a pool of workers for each thread that starts a parallel region. A child has
// none of those workers, but its main thread still counts on them, and would wait for ever. Any
// other thread of the child gets a new pool, so the main thread hands its regions to one of those.
#pragma once

#include <functional>

namespace spotweld::simd {

/// Whether the calling thread may have had a pool before a fork. OpenMP has no way to ask.
bool lost_pool_in_fork();

/// Runs `job` on a thread that was started since the fork, and waits for it. Only a thread that
/// lost its pool may call this, so there is one caller at most.
void run_with_new_pool(const std::function<void()>& job);

}  // namespace spotweld::simd
