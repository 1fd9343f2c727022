// Dense attention with no mask. It serves the Wan integration, and is not public.
#pragma once

#include "spotweld/tensor.hpp"

namespace spotweld {

/// out = softmax(q @ k^T / sqrt(128)) @ v, for each head of each sequence.
///
/// `q` and `out` are [B, S, heads, 128], and `k` and `v` [B, keys, heads, 128] with at least one
/// key. All are float16 or all bfloat16, with each token's heads contiguous and 16-byte aligned.
/// Scores must be below 2^28 in magnitude. It needs a GPU whose Queue has_wgmma().
void dense_attention(const TensorView& q, const TensorView& k, const TensorView& v,
                     const TensorView& out, Stream stream);

}  // namespace spotweld
