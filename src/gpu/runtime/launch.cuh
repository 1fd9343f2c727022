// Launches a kernel on a Queue, with the attributes for PDL, clusters and large shared memory.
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

/// The smem that a CTA can have on every supported GPU, and how much of it is set aside for a
/// kernel's static smem. The rest can be dynamic.
inline constexpr int kPortableSmemBytes = 99 * 1024, kMaxStaticSmemBytes = 11 * 1024;
inline constexpr int kMaxDynamicSmemBytes = kPortableSmemBytes - kMaxStaticSmemBytes;

struct LaunchShape {
  dim3 grid;  ///< The CTAs along y form one cluster, so `grid.y` is the cluster size.
  dim3 block;
  std::size_t smem_bytes = 0;  ///< Dynamic smem for this launch.
  /// The kernel's opt-in limit on dynamic smem. It must be the same for every launch of a kernel,
  /// because the limit belongs to the kernel, which other host threads may be launching too.
  int max_smem_bytes = kMaxDynamicSmemBytes;
  /// The percentage of an SM's on-chip memory that should be smem, with the rest as L1. By default
  /// a kernel that starts early under PDL inherits its predecessor's.
  int carveout = cudaSharedmemCarveoutDefault;
};

/// Throws if a kernel needs more smem than some supported GPUs have. Tests of the portable path
/// then catch the mistake on any GPU.
template <class Kernel>
void require_portable(Kernel kernel, const LaunchShape& shape) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  if (attributes.sharedSizeBytes + shape.max_smem_bytes > kPortableSmemBytes) {
    throw DeviceError("spotweld: a portable kernel asks for more than 99 KB of shared memory");
  }
}

/// Launches `kernel(params)`. On the tuned path the launch uses PDL, so the kernel must call
/// pdl_wait() before it touches memory that an earlier kernel may use (gpu/ptx.cuh).
template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Queue& queue,
            const Params& params) {
  constexpr unsigned kPortableClusterSize = 8;
  if (shape.grid.y > kPortableClusterSize) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  // A kernel must opt in to more than 48 KB of smem, and its static smem counts toward that.
  if (shape.smem_bytes > 48 * 1024 - kMaxStaticSmemBytes) {
    if (queue.path() == Path::kPortable) require_portable(kernel, shape);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shape.max_smem_bytes));
  }
  cudaLaunchAttribute attributes[3] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                        .val = {.programmaticStreamSerializationAllowed = 1}}};
  unsigned attribute_count = 1;
  if (shape.grid.y > 1) {
    attributes[attribute_count++] = {.id = cudaLaunchAttributeClusterDimension,
                                     .val = {.clusterDim = {1, shape.grid.y, 1}}};
  }
  if (shape.carveout != cudaSharedmemCarveoutDefault) {
    attributes[attribute_count++] = {
        .id = cudaLaunchAttributePreferredSharedMemoryCarveout,
        .val = {.sharedMemCarveout = static_cast<unsigned>(shape.carveout)}};
  }
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = shape.block,
                                  .dynamicSmemBytes = shape.smem_bytes,
                                  .stream = queue.stream(),
                                  .attrs = attributes,
                                  .numAttrs = queue.path() == Path::kTuned ? attribute_count : 0};
  void* arguments[] = {const_cast<Params*>(&params)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments));
}

}  // namespace spotweld::gpu
