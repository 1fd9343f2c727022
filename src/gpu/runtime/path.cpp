#include <atomic>

#include "core/environment.hpp"
#include "gpu/runtime/queue.hpp"

namespace spotweld::gpu {
namespace {

std::atomic<Path>& limit_in_force() {
  static std::atomic<Path> limit = static_cast<Path>(
      environment_choice("SPOTWELD_CUDA_PATH", kPathNames).value_or(kPathNames.size() - 1));
  return limit;
}

}  // namespace

void limit_path(Path limit) { limit_in_force() = limit; }

Path path_limit() { return limit_in_force(); }

}  // namespace spotweld::gpu
