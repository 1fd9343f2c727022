#include <algorithm>
#include <atomic>
#include <mutex>
#include <string>

#include "gpu/launch.cuh"
#include "gpu/probe.cuh"
#include "gpu/queue.hpp"
#include "gpu/team.hpp"
#include "spotweld/errors.hpp"
#include "spotweld/info.hpp"

namespace spotweld::gpu {
namespace {

void (*const probe)() = probe_kernel<DeviceFacts>;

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
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    fail_uncovered(device);
  }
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
  int current = 0;
  check(cudaGetDevice(&current));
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
