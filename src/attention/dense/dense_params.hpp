// What the entry point of `dense_attention` hands to its kernel, for one sequence.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"

namespace spotweld::attention {

inline constexpr int kHeadDim = 128;

struct DenseParams {
  Matrix q, k, v, out;  ///< A row holds all the heads of one token.
  int queries, keys, heads;
};

void dense_sm90(const DenseParams& p, const gpu::Queue& queue);

}  // namespace spotweld::attention
