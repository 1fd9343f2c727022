// What the entry points of the gated matmuls share.
#pragma once

#include <string>

#include "core/check.hpp"
#include "spotweld/activation.hpp"

namespace spotweld {

inline void check_gate(const Check& check, Activation activation) {
  if (activation != Activation::kNone && activation <= Activation::kSilu) return;
  check.fail("activation", "kGelu, kTanhGelu or kSilu",
             std::to_string(static_cast<int>(activation)));
}

/// The second kernel of a gated matmul whose own kernel does not apply the gate.
inline void apply_gate(const TensorView& product, Activation activation, const Output& out,
                       Stream stream) {
  if (activation == Activation::kSilu) return swiglu(product, -1, out, stream);
  const GeluForm form = activation == Activation::kGelu ? GeluForm::kExact : GeluForm::kTanh;
  geglu(product, -1, form, out, stream);
}

}  // namespace spotweld
