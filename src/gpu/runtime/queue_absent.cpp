// Replaces queue.cu in a CPU-only build, where making a Queue always throws.
#include "core/check.hpp"
#include "gpu/runtime/queue.hpp"
#include "spotweld/errors.hpp"

namespace spotweld::gpu {

Queue::Queue(Device device, Stream stream) : stream_(stream) {
  throw DeviceError("spotweld: got a tensor on " + to_string(device) +
                    ", but this build is CPU-only. Put nvcc (CUDA 12.8 or later) on PATH and "
                    "build again.");
}

Queue::~Queue() = default;

}  // namespace spotweld::gpu
