// Implements spotweld::check(), which waits for a stream and throws any fault that kernels
// recorded.
#include "spotweld/check.hpp"

#include "core/fault.hpp"
#include "gpu/runtime/queue.hpp"

namespace spotweld {

void check(Device device, Stream stream) {
  if (device.is_cpu()) return;
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) queue.synchronize();
  raise_device_fault();
}

}  // namespace spotweld
