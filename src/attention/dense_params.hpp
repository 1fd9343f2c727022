// What dense_attention's front door hands to its kernel: one sequence.
#pragma once

#include <cstdint>

#include "gemm/gemm_params.hpp"
#include "gpu/queue.hpp"

namespace spotweld::attention {

inline constexpr int kHeadWidth = 128;

struct DenseParams {
  Matrix q, k, v, out;  ///< A row has all of a token's heads.
  int queries, keys, heads;
};

void dense_hopper(const DenseParams& p, const gpu::Queue& queue);

}  // namespace spotweld::attention
