// How operators report failure. They throw one of two exceptions:
//
//   std::invalid_argument   for a bad shape, dtype, device, scalar or overlap. Nothing has been
//                           written. The message names the operator and the argument, and says what
//                           was expected and what was given.
//   spotweld::DeviceError   if the arguments are good, but the device cannot run the call.
//
// A bad value inside a tensor is also a std::invalid_argument. On a GPU it is thrown later, as
// check.hpp describes.
#pragma once

#include <stdexcept>

#include "spotweld/api.hpp"

namespace spotweld {

/// A CUDA call failed, or this build has no code for the device.
class SPOTWELD_API DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace spotweld
