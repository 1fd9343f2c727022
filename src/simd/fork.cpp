// Detects that the process is a forked child, and runs its parallel regions on a new thread.
#include "simd/fork.hpp"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <string>
#include <thread>
#include <utility>

namespace spotweld::simd {
namespace {

/// Wraps a POSIX semaphore, because std::binary_semaphore in libstdc++ 12 can miss a release.
class Semaphore {
 public:
  Semaphore() { sem_init(&semaphore_, 0, 0); }
  void release() { sem_post(&semaphore_); }
  void acquire() {
    while (sem_wait(&semaphore_) != 0) continue;  // A signal interrupted it.
  }

 private:
  sem_t semaphore_ = {};
};

/// A thread that runs one task at a time for a waiting caller, until the process ends.
class Runner {
 public:
  Runner() { std::thread(&Runner::serve, this).detach(); }

  void run(const std::function<void()>& task) {
    task_ = &task;
    started_.release();
    finished_.acquire();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  [[noreturn]] void serve() {
    while (true) {
      started_.acquire();
      try {
        (*task_)();
      } catch (...) {
        error_ = std::current_exception();
      }
      finished_.release();
    }
  }

  Semaphore started_, finished_;
  const std::function<void()>* task_ = nullptr;
  std::exception_ptr error_;
};

/// Detects a fork that happened before this library was loaded, which pthread_atfork() cannot see.
/// Libraries load at random addresses, so if the parent has a mapping at the address of this
/// process's OpenMP library, that library was inherited.
bool inherited_openmp() {
  Dl_info openmp = {};
  if (dladdr(reinterpret_cast<void*>(&omp_get_max_threads), &openmp) == 0) return false;
  std::ifstream mappings("/proc/" + std::to_string(getppid()) + "/maps");
  for (std::string line; std::getline(mappings, line);) {
    const std::uintptr_t start = std::strtoull(line.c_str(), nullptr, 16);
    if (start == reinterpret_cast<std::uintptr_t>(openmp.dli_fbase)) return true;
  }
  return false;
}

Runner* runner = nullptr;
bool is_child = inherited_openmp();

[[gnu::constructor]] void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] {
    is_child = true;
    runner = nullptr;  // The runner's thread does not exist in the child.
  });
}

}  // namespace

bool lost_pool_in_fork() { return is_child && gettid() == getpid() && omp_get_level() == 0; }

void run_with_new_pool(const std::function<void()>& task) {
  if (runner == nullptr) runner = new Runner;
  runner->run(task);
}

}  // namespace spotweld::simd
