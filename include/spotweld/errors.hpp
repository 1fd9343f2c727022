// Operators report failure by exception, before they write anything:
//
//   std::invalid_argument   a bad shape, dtype, device, scalar or overlap. The message names the
//                           operator, the argument, what was expected and what came.
//   spotweld::DeviceError   the arguments were good, but the device cannot run the call.
//
// A bad value inside a tensor on a GPU is thrown later, as check.hpp describes.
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
