// The host side of the CUDA back end. This header needs no CUDA toolkit.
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

inline constexpr bool kBuilt = SPOTWELD_WITH_CUDA;

enum class Path : std::uint8_t {
  kPortable,  ///< Uses only what SM80 has.
  kTuned,     ///< Also uses Hopper's features, such as dependent launch and clusters.
};

inline constexpr std::array<std::string_view, 2> kPathNames = {"portable", "tuned"};

/// Replaces the limit that SPOTWELD_CUDA_PATH gave, so that one test process can run both paths.
void limit_path(Path limit);
Path path_limit();

/// How many clusters of each size run at once, if a block takes a whole SM. A cluster
/// stays within one of the GPU's groups of them, which differ in size from chip to chip.
using ClusterCapacity = std::array<int, 9>;

/// What kernels were compiled for. The device's own architecture would mislead: kernels that the
/// driver made from older PTX hold no dependent-launch wait.
struct Target {
  int arch = 0;  ///< Such as 90.
  bool has_wgmma = false;
};

/// Of the part of a GPU that a stream runs on. A green context has only some SMs.
struct DeviceFacts {
  Target target;
  int sm_count = 0;
  int cluster_blocks = 1;
  ClusterCapacity cluster_capacity = {};
};

struct Context;

/// Where kernels are launched. Its device is the thread's current one for as long as it lives.
class SPOTWELD_API Queue {
 public:
  /// Throws DeviceError if this build cannot run on the device.
  Queue(Device device, Stream stream);
  ~Queue();  // NOLINT(performance-trivially-destructible): it is only in a CPU-only build.
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  /// For kernels that were compiled outside the library.
  void limit_to(Target target) {
    if (target.arch < 90) path_ = Path::kPortable;
    facts_.target.has_wgmma = target.has_wgmma;
  }

  Stream stream() const { return stream_; }
  Path path() const { return path_; }
  int sm_count() const { return facts_.sm_count; }
  /// The most blocks that a cluster can have. It is 1 on the portable path.
  int cluster_blocks() const { return path_ == Path::kTuned ? facts_.cluster_blocks : 1; }
  /// The kernels were compiled for sm_90a, and this is the tuned path.
  bool has_wgmma() const { return path_ == Path::kTuned && facts_.target.has_wgmma; }
  const ClusterCapacity& cluster_capacity() const { return facts_.cluster_capacity; }

  /// Where kernels report faults, as this GPU addresses it (core/fault.hpp).
  Fault* fault_record() const;

  /// The stream is being captured in a CUDA graph.
  bool is_capturing() const;
  void synchronize() const;

 private:
  void restore_context() const;

  Stream stream_;
  Path path_ = Path::kPortable;
  DeviceFacts facts_;
  // NOLINTBEGIN(clang-diagnostic-unused-private-field): a CPU-only build uses neither.
  Context* context_ = nullptr;
  std::optional<CUctx_st*> context_to_restore_;  ///< It holds null if the thread had no context.
  // NOLINTEND(clang-diagnostic-unused-private-field)
};

}  // namespace spotweld::gpu
