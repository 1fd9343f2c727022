#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <string>

#include "gpu/runtime/queue.hpp"
#include "spotweld/errors.hpp"

namespace spotweld::gpu {

/// Throws DeviceError unless `status` is success.
inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so it must not surface again in someone else's check.
  throw DeviceError(std::string("spotweld: CUDA error: ") + cudaGetErrorString(status));
}

/// The shared memory that a block can have on every GPU, and the most of it that is static.
inline constexpr int kPortableSharedBytes = 99 * 1024, kMaxStaticBytes = 11 * 1024;
inline constexpr int kMaxSharedBytes = kPortableSharedBytes - kMaxStaticBytes;

struct LaunchShape {
  dim3 grid;  ///< The blocks along y are one cluster.
  dim3 block;
  std::size_t shared_bytes = 0;
  /// The same for every launch of a kernel, as other threads may be launching it too.
  int max_shared_bytes = kMaxSharedBytes;
};

/// Throws for a kernel that some GPUs would refuse, so that the tests find it on any.
template <class Kernel>
void require_portable(Kernel kernel, const LaunchShape& shape) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  if (attributes.sharedSizeBytes + shape.max_shared_bytes > kPortableSharedBytes) {
    throw DeviceError("spotweld: a portable kernel asks for more than 99 KB of shared memory");
  }
}

/// On the tuned path the kernel may start while the one before it in the stream still runs, so it
/// must call pdl_wait() before it touches what an earlier one may.
template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Queue& queue,
            const Params& params) {
  constexpr unsigned kPortableClusterBlocks = 8;
  if (shape.grid.y > kPortableClusterBlocks) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  // 48 KB are allowed unasked, and a kernel's static shared memory counts toward them.
  if (shape.shared_bytes > 48 * 1024 - kMaxStaticBytes) {
    if (queue.path() == Path::kPortable) require_portable(kernel, shape);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.max_shared_bytes));
  }
  cudaLaunchAttribute attributes[] = {
      {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
       .val = {.programmaticStreamSerializationAllowed = 1}},
      {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {1, shape.grid.y, 1}}}};
  const unsigned used = shape.grid.y > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = shape.block,
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = queue.stream(),
                                  .attrs = attributes,
                                  .numAttrs = queue.path() == Path::kTuned ? used : 0};
  void* arguments[] = {const_cast<Params*>(&params)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments));
}

}  // namespace spotweld::gpu
