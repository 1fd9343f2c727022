#include <cstdint>
#include <utility>

#include "bindings/c/capi_call.hpp"
#include "spotweld/check.hpp"
#include "spotweld/info.hpp"

using namespace spotweld;
using namespace spotweld::capi;

// C++ names things by views of whole string literals, so each ends with a null.

const SpotweldBuildInfo* spotweld_build_info() {
  static const SpotweldBuildInfo kInfo = [] {
    const auto [version, compiler, cuda_version, cuda_archs] = build_info();
    return SpotweldBuildInfo{version.data(), compiler.data(), cuda_version.data(),
                             cuda_archs.data()};
  }();
  return &kInfo;
}

SpotweldStatus spotweld_backend_name(SpotweldDevice device, const char** name) {
  return calling("backend_name", [&](Call call) {
    call.required("name", name) = backend_name(device_of("backend_name", device)).data();
  });
}

SpotweldStatus spotweld_check(SpotweldDevice device, SpotweldStream stream) {
  return guarded([&] { check(device_of("check", device), stream); });
}

const char* spotweld_name_of(SpotweldDType dtype) {
  // Narrowing must not turn an unknown value into a known one.
  return name_of(static_cast<DType>(std::in_range<std::uint8_t>(dtype) ? dtype : UINT8_MAX)).data();
}

SpotweldStatus spotweld_tensor_bytes(const SpotweldShape* shape, SpotweldDType dtype,
                                     size_t* bytes) {
  return calling("tensor_bytes",
                 [&](Call call) { call.required("bytes", bytes) = call.bytes(shape, dtype); });
}
