#include <algorithm>
#include <atomic>
#include <mutex>

#include "gpu/launch.cuh"
#include "gpu/probe.cuh"
#include "gpu/queue.hpp"
#include "gpu/queue_errors.hpp"
#include "gpu/team.hpp"
#include "spotweld/errors.hpp"
#include "spotweld/info.hpp"

namespace spotweld::gpu {
namespace {

void (*const probe)() = probe_kernel<DeviceFacts>;

/// Throws if `status`, from looking up a kernel, means that the build has no code for the device.
void check_covered(cudaError_t status, int device) {
  if (status == cudaSuccess) return;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device));
  const int arch = properties.major * 10 + properties.minor;
  // The runtime may refuse a GPU that it no longer supports with some other error.
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      arch < kOldestArch) {
    cudaGetLastError();
    throw DeviceError(uncovered_message(build_info().cuda_archs, properties.name, arch));
  }
}

/// It is a Queue's first call to CUDA, and so the one that meets a driver that is too old.
int current_device() {
  int device = 0;
  const cudaError_t status = cudaGetDevice(&device);
  if (int driver = 0;
      status == cudaErrorInsufficientDriver && cudaDriverGetVersion(&driver) == cudaSuccess) {
    cudaGetLastError();
    throw DeviceError(old_driver_message(CUDART_VERSION, driver));
  }
  check(status);
  return device;
}

/// For blocks that each need a multiprocessor to themselves.
void measure_clusters(int device, DeviceFacts& facts) {
  int shared_bytes = 0;
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  cudaLaunchConfig_t config{.gridDim = RowTeam::kMaxBlocks,
                            .blockDim = RowTeam::kMaxThreads,
                            .dynamicSmemBytes = static_cast<std::size_t>(shared_bytes)};
  check(cudaOccupancyMaxPotentialClusterSize(&facts.cluster_blocks, probe, &config));
  facts.cluster_blocks = std::clamp(facts.cluster_blocks, 1, RowTeam::kMaxBlocks);

  facts.cluster_capacity[1] = facts.multiprocessors;
  const unsigned largest = std::min<int>(facts.cluster_blocks, facts.cluster_capacity.size() - 1);
  for (unsigned blocks = 2; blocks <= largest; ++blocks) {
    cudaLaunchAttribute size{.id = cudaLaunchAttributeClusterDimension,
                             .val = {.clusterDim = {blocks, 1, 1}}};
    config.gridDim = blocks;
    config.attrs = &size;
    config.numAttrs = 1;
    check(cudaOccupancyMaxActiveClusters(&facts.cluster_capacity[blocks], probe, &config));
  }
}

/// `device` must be the current one.
DeviceFacts measure(int device) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  check_covered(status, device);
  check(status);
  DeviceFacts facts{.target = target_of(attributes)};
  check(cudaDeviceGetAttribute(&facts.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  if (facts.target.arch >= 90) measure_clusters(device, facts);
  return facts;
}

/// The same, remembered.
DeviceFacts facts_of(int device) {
  static struct {
    std::atomic<bool> ready;
    DeviceFacts facts;
  } known[64];
  if (device >= static_cast<int>(std::size(known))) return measure(device);
  auto& [ready, facts] = known[device];
  if (!ready) {
    static std::mutex measuring;
    const std::lock_guard lock(measuring);
    if (!ready) facts = measure(device);
    ready = true;
  }
  return facts;
}

}  // namespace

Queue::Queue(Device device, Stream stream) : stream_(stream) {
  const int current = current_device();
  if (current != device.index) {
    check(cudaSetDevice(device.index));
    device_to_restore_ = current;
  }
  try {
    facts_ = facts_of(device.index);
    path_ = facts_.target.arch >= 90 ? path_limit() : Path::kPortable;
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
