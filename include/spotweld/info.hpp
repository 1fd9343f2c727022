// How the loaded library was built, and which kernels it uses on a device.
#pragma once

#include <string_view>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

struct BuildInfo {
  std::string_view version;  ///< Such as "0.4.0".
  std::string_view compiler;
  std::string_view cuda_version;  ///< Empty in a CPU-only build.
  std::string_view cuda_archs;    ///< Space-separated, such as "80 90a".
};

/// Describes the library that is loaded. The strings live as long as the process.
SPOTWELD_API BuildInfo build_info();

/// Returns the name of the back end that operators use on a device.
///
/// On the CPU it is "avx512", "avx2" or "baseline", and the environment variable SPOTWELD_CPU_ISA
/// caps the choice. On a GPU it is "tuned" (Hopper and later) or "portable", and
/// SPOTWELD_CUDA_PATH=portable forces the second. Throws DeviceError for a GPU that this build
/// cannot run on.
SPOTWELD_API std::string_view backend_name(Device device);

}  // namespace spotweld
