// Calls into the CUDA driver API. Its functions are looked up at run time and not linked, so the
// library still loads on a machine with no driver.
#pragma once

#include <cudaTypedefs.h>

#include <string>

#include "gpu/runtime/launch.cuh"
#include "spotweld/errors.hpp"

namespace spotweld::gpu {

template <class Pointer>
class DriverFunction {
 public:
  /// `version` is the suffix of the `Pointer` typedef, such as 12000 for PFN_cuCtxGetId_v12000. If
  /// the driver is older than that, every call fails.
  DriverFunction(const char* name, unsigned version) : name_(name) {
    void* address = nullptr;
    const cudaError_t status =
        cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableLegacyStream);
    if (status != cudaSuccess) cudaGetLastError();
    function_ = reinterpret_cast<Pointer>(address);
  }

  /// Throws DeviceError if the call fails.
  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (const CUresult status = unchecked(arguments...); status != CUDA_SUCCESS) {
      throw DeviceError("spotweld: CUDA error " + std::to_string(status) + " in " + name_);
    }
  }

  template <class... Arguments>
  CUresult unchecked(Arguments... arguments) const {
    return function_ ? function_(arguments...) : CUDA_ERROR_NOT_FOUND;
  }

 private:
  const char* name_;
  Pointer function_;
};

}  // namespace spotweld::gpu
