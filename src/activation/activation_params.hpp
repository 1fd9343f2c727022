// What the activations' entry point hands to their back ends.
#pragma once

#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "quant/encoded.hpp"
#include "simd/isa.hpp"
#include "spotweld/activation.hpp"

namespace spotweld {

/// out = function(x), times `up` if that is present.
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
