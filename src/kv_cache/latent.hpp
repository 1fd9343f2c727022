// A form of latent_write for the DSA kernel table, whose callers pass the reciprocal of the scale.
#pragma once

#include "spotweld/dsa.hpp"

namespace spotweld::dsa {

/// Runs latent_write, multiplying by exactly `inv_scale`. Passing `1 / inv_scale` as the cache's
/// scale would not do, since taking a reciprocal twice does not always give the same float back.
void latent_write_by_inverse(const TensorView& kv, const TensorView& weight,
                             const TensorView& entries, const TensorView& slots, float eps,
                             float inv_scale, Stream stream);

}  // namespace spotweld::dsa
