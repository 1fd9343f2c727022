// Queue, the host's handle for launching kernels on one device and stream. This header does not
// need the CUDA toolkit, so every operator's entry point can include it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

struct CUctx_st;

namespace spotweld {
struct Fault;
}

namespace spotweld::gpu {

/// False in a CPU-only build. Guard calls into CUDA code with `if constexpr (gpu::kBuilt)`.
inline constexpr bool kBuilt = SPOTWELD_WITH_CUDA;

/// Which GPU features a launch may use.
enum class Path : std::uint8_t {
  kPortable,  ///< Only what SM80 has.
  kTuned,     ///< Also what SM90 added, such as PDL and clusters.
};

inline constexpr std::array<std::string_view, 2> kPathNames = {"portable", "tuned"};

/// Overrides the limit from SPOTWELD_CUDA_PATH, so that one test process can run both paths.
void limit_path(Path limit);
Path path_limit();

/// Element n is how many clusters of n CTAs can run at once, if each CTA fills an SM. This cannot
/// be derived from the SM count: a cluster must fit in one GPC, and GPC sizes vary from chip to
/// chip.
using ClusterCapacity = std::array<int, 9>;

/// The architecture that the kernels were compiled for, which may be older than the device. This is
/// what decides the path. For example, a kernel that the driver compiled from SM80 PTX has no
/// pdl_wait(), so it must not be launched with PDL even on Hopper.
struct Target {
  int arch = 0;  ///< For example, 90 for SM90.
  bool has_wgmma = false;
};

/// The properties of the part of a GPU that a stream runs on. In a green context, that is only some
/// of the SMs.
struct DeviceFacts {
  Target target;
  int sm_count = 0;
  int max_cluster_size = 1;
  ClusterCapacity cluster_capacity = {};
};

/// The properties of a GPU's memory, which all its contexts share.
struct MemoryFacts {
  std::int64_t l2_bytes = 0;
  double bytes_per_cycle = 0;  ///< The peak DRAM bandwidth, for each cycle of the top SM clock.
};

/// The properties of each of a GPU's SMs.
struct SmFacts {
  int arch = 0;  ///< The GPU's own compute capability, such as 89. The Target's may be older.
  int smem_bytes = 0;
};

struct Context;

/// A device and a stream to launch kernels on, with the device properties that kernel selection
/// needs. An operator makes one for each call, which is cheap because the properties are cached.
/// The device is current on the calling thread for the Queue's lifetime, and the previous context
/// is restored afterwards.
class SPOTWELD_API Queue {
 public:
  /// Throws DeviceError if this build cannot run on the device.
  Queue(Device device, Stream stream);
  ~Queue();  // NOLINT(performance-trivially-destructible): true only in a CPU-only build.
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  /// Restricts the queue to the features of `target`, for kernels that a user compiled outside the
  /// library.
  void limit_to(Target target) {
    if (target.arch < 90) path_ = Path::kPortable;
    facts_.target.has_wgmma = target.has_wgmma;
  }

  Stream stream() const { return stream_; }
  Path path() const { return path_; }
  int sm_count() const { return facts_.sm_count; }
  /// The most CTAs that a cluster can have, which is 1 on the portable path.
  int max_cluster_size() const { return path_ == Path::kTuned ? facts_.max_cluster_size : 1; }
  /// True if WGMMA may be used: the kernels were compiled for sm_90a, and the path is tuned.
  bool has_wgmma() const { return path_ == Path::kTuned && facts_.target.has_wgmma; }
  const ClusterCapacity& cluster_capacity() const { return facts_.cluster_capacity; }
  const MemoryFacts& memory() const;
  const SmFacts& sm() const;

  /// The device address of the fault record, for a FaultSink (core/fault.hpp).
  Fault* fault_record() const;

  /// True if the stream is being captured into a CUDA graph.
  bool is_capturing() const;
  void synchronize() const;

 private:
  void restore_context() const;

  Stream stream_;
  Path path_ = Path::kPortable;
  DeviceFacts facts_;
  // NOLINTBEGIN(clang-diagnostic-unused-private-field): a CPU-only build uses neither.
  Context* context_ = nullptr;
  /// Empty if the context was not changed, and null if the thread had no context before.
  std::optional<CUctx_st*> context_to_restore_;
  // NOLINTEND(clang-diagnostic-unused-private-field)
};

}  // namespace spotweld::gpu
