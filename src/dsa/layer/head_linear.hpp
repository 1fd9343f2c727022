// head_linear as a batched matmul, for the DSA layer, which sets flags on it before the launch.
#pragma once

#include "gemm/gemm_params.hpp"

namespace spotweld::dsa {

/// Describes one matmul for each head. The operands must already be valid for head_linear.
LinearBatch batch_of_heads(const TensorView& x, const TensorView& weight, const TensorView& out);

}  // namespace spotweld::dsa
