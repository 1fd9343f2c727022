#pragma once

#include <string_view>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

struct BuildInfo {
  std::string_view version;
  std::string_view compiler;
  std::string_view cuda_version;  ///< Empty in a CPU-only build.
  std::string_view cuda_archs;    ///< Space-separated, such as "80 90a".
};

SPOTWELD_API BuildInfo build_info();

/// The back end that operators use on a device.
///
/// The CPU has "avx512", "avx2" and "baseline"; the environment variable SPOTWELD_CPU_ISA caps the
/// choice. A GPU has "tuned" (Hopper and later) and "portable"; SPOTWELD_CUDA_PATH=portable forces
/// the second. Throws DeviceError for a GPU that this build cannot run on.
SPOTWELD_API std::string_view backend_name(Device device);

}  // namespace spotweld
