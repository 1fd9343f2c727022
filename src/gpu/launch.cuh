#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "gpu/queue.hpp"

namespace spotweld::gpu {

/// Throws DeviceError unless `status` is success.
void check(cudaError_t status);

struct LaunchShape {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes = 0;
};

/// On the tuned path the kernel may start while the one before it in the stream still runs, so it
/// must call wait_for_predecessor() before its first load or store.
template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Queue& queue,
            const Params& params) {
  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = shape.block,
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = queue.stream(),
                                  .attrs = &dependent,
                                  .numAttrs = queue.path() == Path::kTuned ? 1U : 0U};
  void* arguments[] = {const_cast<Params*>(&params)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments));
}

}  // namespace spotweld::gpu
