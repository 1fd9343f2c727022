// The entry point of `latent_write`, for callers inside the library that hold the scale's inverse.
#pragma once

#include "spotweld/dsa.hpp"

namespace spotweld::dsa {

/// As `latent_write`. Taking the reciprocal of `inv_scale` twice would not always give it back.
void latent_write_by_inverse(const TensorView& kv, const TensorView& weight,
                             const TensorView& entries, const TensorView& slots, float eps,
                             float inv_scale, Stream stream);

}  // namespace spotweld::dsa
