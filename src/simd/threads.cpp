// Runs parallel loops on OpenMP, and allocates each thread's workspace.
#include "simd/threads.hpp"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <new>
#include <system_error>

#include "simd/fork.hpp"

namespace spotweld::simd {
namespace {

/// Below this many elements, waking the threads costs more than they save.
constexpr std::int64_t kParallelElements = 32768;

/// An exception must not leave an OpenMP region, so the first one is kept and rethrown afterwards.
void run_in_parallel(std::int64_t tasks, RangeFunction run) {
  std::exception_ptr error;
  std::atomic_flag failed;
#pragma omp parallel
  {
    const std::int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    try {
      run.call(run.closure, ceil_div(tasks * thread, threads),
               ceil_div(tasks * (thread + 1), threads));
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

pthread_key_t make_workspace_key() {
  pthread_key_t key = {};
  if (const int error = pthread_key_create(&key, std::free)) {
    throw std::system_error(error, std::generic_category(), "pthread_key_create");
  }
  return key;
}

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void run_tasks(std::int64_t tasks, std::int64_t total_elements, RangeFunction run) {
  const int threads = tasks > 1 && total_elements >= kParallelElements ? thread_count() : 1;
  if (threads == 1) return run.call(run.closure, 0, tasks);
  if (!lost_pool_in_fork()) return run_in_parallel(tasks, run);
  run_with_new_pool([&] {
    omp_set_num_threads(threads);
    run_in_parallel(tasks, run);
  });
}

void* thread_workspace() {
  // This uses a pthread key because a thread_local would be destroyed before the program's static
  // objects, whose destructors may still call an operator.
  static const pthread_key_t kKey = make_workspace_key();
  if (void* workspace = pthread_getspecific(kKey)) return workspace;
  void* workspace = std::aligned_alloc(kWorkspaceAlignment, kWholeWorkspaceBytes);
  if (workspace == nullptr || pthread_setspecific(kKey, workspace) != 0) {
    std::free(workspace);
    throw std::bad_alloc();
  }
  return workspace;
}

}  // namespace spotweld::simd
