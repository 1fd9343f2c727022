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

/// POSIX's, since libstdc++ 12's std::binary_semaphore can miss a release.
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

/// A thread that runs one job at a time, until the process ends.
class Runner {
 public:
  Runner() { std::thread(&Runner::serve, this).detach(); }

  void run(const std::function<void()>& job) {
    job_ = &job;
    started_.release();
    finished_.acquire();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  [[noreturn]] void serve() {
    while (true) {
      started_.acquire();
      try {
        (*job_)();
      } catch (...) {
        error_ = std::current_exception();
      }
      finished_.release();
    }
  }

  Semaphore started_, finished_;
  const std::function<void()>* job_ = nullptr;
  std::exception_ptr error_;
};

/// Tells of a fork that came before this library was loaded. Libraries are put at random addresses,
/// so a parent that has OpenMP where this process does has handed it down.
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
    runner = nullptr;  // Its thread stayed in the parent.
  });
}

}  // namespace

bool lost_pool_in_fork() { return is_child && gettid() == getpid() && omp_get_level() == 0; }

void run_with_new_pool(const std::function<void()>& job) {
  if (runner == nullptr) runner = new Runner;
  runner->run(job);
}

}  // namespace spotweld::simd
