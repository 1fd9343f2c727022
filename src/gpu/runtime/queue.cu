// Implements Queue: selects the CUDA context, queries and caches its properties, and maps the fault
// record.
#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "core/fault.hpp"
#include "gpu/rows/team.hpp"
#include "gpu/runtime/driver.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/runtime/probe.cuh"
#include "gpu/runtime/queue.hpp"
#include "gpu/runtime/queue_errors.hpp"
#include "spotweld/errors.hpp"
#include "spotweld/info.hpp"

namespace spotweld::gpu {

/// What the library caches for each CUDA context.
struct Context {
  Context(const DeviceFacts& facts, const MemoryFacts& memory, const SmFacts& sm)
      : facts(facts), memory(memory), sm(sm) {}

  const DeviceFacts facts;
  const MemoryFacts memory;
  const SmFacts sm;
  std::once_flag is_mapped;
  Fault* fault_record = nullptr;
};

namespace {

void (*const probe)() = probe_kernel<DeviceFacts>;

/// Throws a helpful error if `status`, from looking up a kernel, means that this build has no code
/// for the device.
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

/// Returns the thread's current device. This is a Queue's first call into CUDA, so it is also where
/// a missing or outdated driver is diagnosed.
int current_device() {
  int device = 0;
  const cudaError_t status = cudaGetDevice(&device);
  if (int version = 0;
      status == cudaErrorInsufficientDriver && cudaDriverGetVersion(&version) == cudaSuccess) {
    cudaGetLastError();
    throw DeviceError(old_driver_message(CUDART_VERSION, version));
  }
  check(status);
  return device;
}

/// The driver API functions that a Queue needs. It saves and restores the current context through
/// the driver because the runtime API would create a context as a side effect.
struct Driver {
  DriverFunction<PFN_cuCtxGetCurrent_v4000> get_current{"cuCtxGetCurrent", 4000};
  DriverFunction<PFN_cuCtxSetCurrent_v4000> set_current{"cuCtxSetCurrent", 4000};
  DriverFunction<PFN_cuCtxGetId_v12000> get_id{"cuCtxGetId", 12000};
  DriverFunction<PFN_cuCtxGetDevResource_v12040> get_resource{"cuCtxGetDevResource", 12040};
  DriverFunction<PFN_cuStreamGetCtx_v9020> get_stream_context{"cuStreamGetCtx", 9020};
};

const Driver& driver() {
  static const Driver kDriver;
  return kDriver;
}

int attribute_of(int device, cudaDeviceAttr name) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

/// Queries the largest cluster size and the cluster capacity, for CTAs that each fill an SM.
void query_clusters(int device, Stream stream, DeviceFacts& facts) {
  const int smem_bytes = attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, smem_bytes));
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  cudaLaunchConfig_t config{.gridDim = RowTeam::kMaxCtas,
                            .blockDim = RowTeam::kMaxThreads,
                            .dynamicSmemBytes = static_cast<std::size_t>(smem_bytes),
                            .stream = stream};
  check(cudaOccupancyMaxPotentialClusterSize(&facts.max_cluster_size, probe, &config));
  facts.max_cluster_size = std::clamp(facts.max_cluster_size, 1, RowTeam::kMaxCtas);

  facts.cluster_capacity[1] = facts.sm_count;
  const unsigned largest = std::min<int>(facts.max_cluster_size, facts.cluster_capacity.size() - 1);
  for (unsigned ctas = 2; ctas <= largest; ++ctas) {
    cudaLaunchAttribute size{.id = cudaLaunchAttributeClusterDimension,
                             .val = {.clusterDim = {ctas, 1, 1}}};
    config.gridDim = ctas;
    config.attrs = &size;
    config.numAttrs = 1;
    check(cudaOccupancyMaxActiveClusters(&facts.cluster_capacity[ctas], probe, &config));
  }
}

/// Queries the facts of a context. `device` must be current, and `context` must be the stream's.
DeviceFacts query_device(int device, CUcontext context, Stream stream) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  check_covered(status, device);
  check(status);
  DeviceFacts facts{.target = target_of(attributes)};
  // A green context has only some of the SMs. Drivers that predate green contexts lack this query.
  if (CUdevResource resource{}; driver().get_resource.unchecked(
                                    context, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS) {
    facts.sm_count = static_cast<int>(resource.sm.smCount);
  } else {
    facts.sm_count = attribute_of(device, cudaDevAttrMultiProcessorCount);
  }
  if (facts.target.arch >= 90) query_clusters(device, stream, facts);
  return facts;
}

MemoryFacts query_memory(int device) {
  const auto attribute = [&](cudaDeviceAttr name) { return attribute_of(device, name); };
  // DRAM transfers on both edges of its clock.
  const double bytes_per_dram_cycle = 2.0 * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  const double bytes_per_cycle = bytes_per_dram_cycle * attribute(cudaDevAttrMemoryClockRate) /
                                 std::max(attribute(cudaDevAttrClockRate), 1);
  // A virtual GPU may report no bandwidth. It then gets what is usual for its number of SMs.
  constexpr double kUsualBytesPerSm = 13;
  const double usual = kUsualBytesPerSm * attribute(cudaDevAttrMultiProcessorCount);
  return {.l2_bytes = attribute(cudaDevAttrL2CacheSize),
          .bytes_per_cycle = bytes_per_cycle >= 1 ? bytes_per_cycle : usual};
}

SmFacts query_sm(int device) {
  return {.arch = 10 * attribute_of(device, cudaDevAttrComputeCapabilityMajor) +
                  attribute_of(device, cudaDevAttrComputeCapabilityMinor),
          .smem_bytes = attribute_of(device, cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
}

/// Returns the cache entry for the stream's context, creating it on first use.
Context& context_of(int device, Stream stream) {
  // The key includes the context's id, because the driver may reuse a destroyed context's handle.
  using Key = std::pair<CUcontext, unsigned long long>;
  Key key;
  if (driver().get_stream_context.unchecked(stream, &key.first) != CUDA_SUCCESS) {
    check(cudaSetDevice(device));  // After cudaDeviceReset(), this starts the context again.
    driver().get_stream_context(stream, &key.first);
  }
  driver().get_id(key.first, &key.second);
  constinit thread_local std::pair<Key, Context*> last;
  if (last.first == key) return *last.second;

  static std::mutex mutex;
  // The map is never destroyed, because other threads may still call while the process exits.
  static auto& cache = *new std::map<Key, Context>;
  const std::lock_guard lock(mutex);
  auto found = cache.find(key);
  if (found == cache.end()) {
    const DeviceFacts facts = query_device(device, key.first, stream);
    found = cache.try_emplace(key, facts, query_memory(device), query_sm(device)).first;
  }
  last = {key, &found->second};
  return found->second;
}

/// Makes the host's fault record writable by the current device, and returns its address there.
Fault* map_fault_record() {
  Fault* record = device_fault_record();
  // The first call may come during a graph capture, whose default mode forbids registering memory.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  cudaPointerAttributes attributes{};
  cudaError_t status = cudaPointerGetAttributes(&attributes, record);
  if (status == cudaSuccess && attributes.type == cudaMemoryTypeUnregistered) {
    status =
        cudaHostRegister(record, sizeof *record, cudaHostRegisterPortable | cudaHostRegisterMapped);
  }
  void* mapped = nullptr;
  if (status == cudaSuccess) status = cudaHostGetDevicePointer(&mapped, record, 0);
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  check(status);
  return static_cast<Fault*>(mapped);
}

}  // namespace

Queue::Queue(Device device, Stream stream) : stream_(stream) {
  const bool is_current = current_device() == device.index;
  CUcontext current = nullptr;
  driver().get_current(&current);
  if (current == nullptr || !is_current) {
    check(cudaSetDevice(device.index));
    context_to_restore_ = current;
  }
  try {
    context_ = &context_of(device.index, stream);
    facts_ = context_->facts;
    path_ = facts_.target.arch >= 90 ? path_limit() : Path::kPortable;
  } catch (...) {
    restore_context();
    throw;
  }
}

Queue::~Queue() { restore_context(); }

void Queue::restore_context() const {
  if (context_to_restore_) driver().set_current.unchecked(*context_to_restore_);
}

const MemoryFacts& Queue::memory() const { return context_->memory; }

const SmFacts& Queue::sm() const { return context_->sm; }

Fault* Queue::fault_record() const {
  std::call_once(context_->is_mapped, [&] { context_->fault_record = map_fault_record(); });
  return context_->fault_record;
}

bool Queue::is_capturing() const {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream_, &capture));
  return capture != cudaStreamCaptureStatusNone;
}

void Queue::synchronize() const { check(cudaStreamSynchronize(stream_)); }

}  // namespace spotweld::gpu
