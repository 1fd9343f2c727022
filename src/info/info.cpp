// Reports how the library was built, and which back end a device will use.
#include "spotweld/info.hpp"

#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"

namespace spotweld {

BuildInfo build_info() {
  return {SPOTWELD_VERSION, SPOTWELD_COMPILER, SPOTWELD_CUDA_VERSION, SPOTWELD_CUDA_ARCHS};
}

std::string_view backend_name(Device device) {
  if (device.is_cpu()) return simd::kIsaNames.at(static_cast<std::size_t>(simd::active_isa()));
  return gpu::kPathNames.at(static_cast<std::size_t>(gpu::Queue(device, nullptr).path()));
}

}  // namespace spotweld
