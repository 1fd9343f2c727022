// The parameters and back ends of gelu, swiglu and geglu.
#pragma once

#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "quant/encoded_rows.hpp"
#include "simd/isa.hpp"
#include "spotweld/activation.hpp"

namespace spotweld {

/// out = function(x) * up, or function(x) if `up` is absent.
struct ActivationParams {
  RowGrid grid = {};
  Activation function = Activation::kSilu;
  Rows x, up;
  EncodedRows out;
};

template <simd::Isa>
void activation_cpu(const ActivationParams& p);

void activation_cuda(const ActivationParams& p, const gpu::Queue& queue);

}  // namespace spotweld
