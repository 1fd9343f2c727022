// The error messages for a GPU or driver that this build cannot use. They are kept apart from the
// CUDA code so that they can be tested on a machine without a GPU.
#pragma once

#include <string>
#include <string_view>

namespace spotweld::gpu {

inline constexpr int kOldestArch = 80;

/// The message for a GPU that the build has no code for. `arch` is its architecture, such as 90.
inline std::string uncovered_message(std::string_view built_archs, std::string_view gpu, int arch) {
  const std::string facts = "spotweld: this build has code for " + std::string(built_archs) +
                            ", but the " + std::string(gpu) + " is sm_" + std::to_string(arch);
  if (arch < kOldestArch) return facts + ". Spotweld needs sm_80 or later.";
  return facts + ". Build again from source on this machine, or with SPOTWELD_CUDA_ARCHS=" +
         std::to_string(arch) + (arch >= 90 ? "a." : ".");
}

/// The message for a missing or outdated driver. Versions use CUDA's encoding, such as 12080 for
/// 12.8, and `driver` is 0 if there is no driver.
inline std::string old_driver_message(int runtime, int driver) {
  if (driver == 0) return "spotweld: got a tensor on a GPU, but found no NVIDIA driver.";
  const auto name = [](int version) {
    return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  };
  return "spotweld: this build uses " + name(runtime) + ", but the NVIDIA driver is for " +
         name(driver) +
         ". Update the driver, or build again from source with a toolkit that it supports, 12.8 or "
         "later.";
}

}  // namespace spotweld::gpu
