// What dense_attention's entry point hands to its kernel: one sequence.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"

namespace spotweld::attention {

inline constexpr int kHeadDim = 128;

struct DenseParams {
  Matrix q, k, v, out;  ///< A row has all of a token's heads.
  int queries, keys, heads;
};

void dense_hopper(const DenseParams& p, const gpu::Queue& queue);

}  // namespace spotweld::attention
