#pragma once

#include "gemm/gemm_params.hpp"

namespace spotweld::dsa {

/// Of operands that suit `head_linear`.
LinearStack stack_of_heads(const TensorView& x, const TensorView& weight, const TensorView& out);

}  // namespace spotweld::dsa
