#include <algorithm>
#include <atomic>
#include <string>

#include "gpu/launch.cuh"
#include "gpu/queue.hpp"
#include "gpu/team.hpp"
#include "spotweld/errors.hpp"
#include "spotweld/info.hpp"

namespace spotweld::gpu {
namespace {

__global__ void probe_kernel() {}

[[noreturn]] void fail_uncovered(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device));
  const std::string arch = std::to_string(properties.major * 10 + properties.minor);
  const std::string advice =
      properties.major < 8 ? "Spotweld needs sm_80 or later."
                           : "Build again on this machine, or with SPOTWELD_CUDA_ARCHS=" + arch +
                                 (properties.major >= 9 ? "a." : ".");
  throw DeviceError("spotweld: this build has code for " + std::string(build_info().cuda_archs) +
                    ", but the " + properties.name + " is sm_" + arch + ". " + advice);
}

struct alignas(8) DeviceFacts {
  /// What its kernels were compiled for, such as 90. The device's own architecture would mislead:
  /// kernels that the driver made from older PTX hold no dependent-launch wait.
  std::int16_t compiled_arch;
  std::int16_t cluster_blocks;
  int multiprocessors;
};

/// The largest cluster that fits even if each block needs a multiprocessor to itself.
int largest_cluster(int device) {
  int shared_bytes = 0;
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_bytes));
  check(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  const cudaLaunchConfig_t config{.gridDim = RowTeam::kMaxBlocks,
                                  .blockDim = RowTeam::kMaxThreads,
                                  .dynamicSmemBytes = static_cast<std::size_t>(shared_bytes)};
  int blocks = 1;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, probe_kernel, &config));
  return std::clamp(blocks, 1, RowTeam::kMaxBlocks);
}

/// `device` must be the current one.
DeviceFacts facts_of(int device) {
  static std::atomic<DeviceFacts> known[64];
  const bool cached = device < static_cast<int>(std::size(known));
  DeviceFacts facts = cached ? known[device].load() : DeviceFacts{};
  if (facts.compiled_arch != 0) return facts;

  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    fail_uncovered(device);
  }
  check(status);
  facts.compiled_arch = attributes.ptxVersion;
  facts.cluster_blocks = facts.compiled_arch >= 90 ? largest_cluster(device) : 1;
  check(cudaDeviceGetAttribute(&facts.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  if (cached) known[device] = facts;
  return facts;
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so it must not surface again in someone else's check.
  throw DeviceError(std::string("spotweld: CUDA error: ") + cudaGetErrorString(status));
}

Queue::Queue(Device device, Stream stream) : stream_(stream) {
  int current = 0;
  check(cudaGetDevice(&current));
  if (current != device.index) {
    check(cudaSetDevice(device.index));
    device_to_restore_ = current;
  }
  try {
    const DeviceFacts facts = facts_of(device.index);
    path_ = facts.compiled_arch >= 90 ? path_limit() : Path::kPortable;
    multiprocessors_ = facts.multiprocessors;
    cluster_blocks_ = path_ == Path::kTuned ? facts.cluster_blocks : 1;
  } catch (...) {
    cudaSetDevice(current);
    throw;
  }
}

Queue::~Queue() {
  if (device_to_restore_ >= 0) cudaSetDevice(device_to_restore_);
}

bool Queue::read_back(void* host, const void* device, std::size_t bytes) const {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream_, &capture));
  if (capture != cudaStreamCaptureStatusNone) return false;
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream_));
  check(cudaStreamSynchronize(stream_));
  return true;
}

}  // namespace spotweld::gpu
