#pragma once

#include "bindings/ffi/ffi.hpp"

namespace spotweld::ffi {

/// `scale` counts only if there is no `scale_tensor`.
inline dsa::LatentCache cache_of(const Call& call, Tensor entries, OptionalTensor scale_tensor,
                                 double scale) {
  const TensorView view = call.view("cache", entries, "uint8 or float8_e4m3fn");
  if (const auto tensor = call.view("scale", scale_tensor, "float32")) return {view, *tensor};
  return {view, static_cast<float>(scale)};
}

}  // namespace spotweld::ffi
