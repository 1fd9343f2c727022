// What every function of the C API is written with: C's types become C++'s, and exceptions become
// a status and the thread's last error.
#pragma once

#include <string_view>

#include "spotweld/spotweld.h"
#include "spotweld/tensor.hpp"

namespace spotweld::capi {

/// Carries a status through C++ code, from a C function that has already set the last error.
struct Failure {
  SpotweldStatus status;
};

/// For the exception that is being handled.
SpotweldStatus record_failure() noexcept;

template <class Run>
SpotweldStatus guarded(Run run) noexcept {
  try {
    run();
    return SPOTWELD_OK;
  } catch (...) {
    return record_failure();
  }
}

Device device_of(std::string_view op, SpotweldDevice device);

/// Calls a C++ function that takes the device first.
template <class Function, class... Arguments>
SpotweldStatus forward_to(Function function, std::string_view op, SpotweldDevice device,
                          Arguments... arguments) noexcept {
  return guarded([&] { function(device_of(op, device), arguments...); });
}

}  // namespace spotweld::capi
