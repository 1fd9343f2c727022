// Holds the limit that SPOTWELD_CUDA_PATH puts on the choice between the portable and tuned paths.
#include <atomic>

#include "core/environment.hpp"
#include "gpu/runtime/queue.hpp"

namespace spotweld::gpu {
namespace {

std::atomic<Path>& current_limit() {
  static std::atomic<Path> limit = static_cast<Path>(
      environment_choice("SPOTWELD_CUDA_PATH", kPathNames).value_or(kPathNames.size() - 1));
  return limit;
}

}  // namespace

void limit_path(Path limit) { current_limit() = limit; }

Path path_limit() { return current_limit(); }

}  // namespace spotweld::gpu
