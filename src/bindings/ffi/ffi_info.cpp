#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include "bindings/ffi/export.hpp"
#include "core/check.hpp"
#include "core/fault.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"

namespace spotweld::ffi {

using tvm::ffi::String;

String to_ffi(std::string_view text) { return {text.data(), text.size()}; }

tvm::ffi::Map<String, String> build_info() {
  const BuildInfo info = spotweld::build_info();
  return {{"version", to_ffi(info.version)},
          {"compiler", to_ffi(info.compiler)},
          {"cuda_version", to_ffi(info.cuda_version)},
          {"cuda_archs", to_ffi(info.cuda_archs)}};
}

String cpu_backend() { return to_ffi(backend_name(Device::cpu())); }

String cuda_backend(int index) { return to_ffi(backend_name(Device::cuda(index))); }

bool has_amx() { return simd::has_amx(); }

bool has_wgmma(int index) { return gpu::Queue(Device::cuda(index), nullptr).has_wgmma(); }

void raise_device_fault() { spotweld::raise_device_fault(); }

/// Caps the CPU's or the GPU's back end, whichever has one of this name.
void limit_backend(const String& name) {
  const std::string_view wanted(name.data(), name.size());
  for (std::size_t i = 0; i < simd::kIsaNames.size(); ++i) {
    if (simd::kIsaNames.at(i) == wanted) return simd::limit_isa(static_cast<simd::Isa>(i));
  }
  for (std::size_t i = 0; i < gpu::kPathNames.size(); ++i) {
    if (gpu::kPathNames.at(i) == wanted) return gpu::limit_path(static_cast<gpu::Path>(i));
  }
  Check("limit_backend").fail("name", "that of a back end", wanted);
}

SPOTWELD_FFI_FUNCTION(build_info)
SPOTWELD_FFI_FUNCTION(cpu_backend)
SPOTWELD_FFI_FUNCTION(cuda_backend)
SPOTWELD_FFI_FUNCTION(has_amx)
SPOTWELD_FFI_FUNCTION(has_wgmma)
SPOTWELD_FFI_FUNCTION(limit_backend)
SPOTWELD_FFI_FUNCTION(raise_device_fault)

}  // namespace spotweld::ffi
