#include "bindings/ffi/export.hpp"

namespace spotweld::ffi {

void rmsnorm(In<"x"> x, In<"weight"> weight, Result out, Float<"eps"> eps,
             Float<"weight_offset"> offset, CurrentStream stream) {
  spotweld::rmsnorm(x, weight, eps, offset, out, stream);
}
SPOTWELD_FFI_OPERATOR(rmsnorm)

void layernorm(In<"x"> x, In<"weight"> weight, OptionalIn<"bias"> bias, Result out,
               Float<"eps"> eps, CurrentStream stream) {
  spotweld::layernorm(x, weight, bias, eps, out, stream);
}
SPOTWELD_FFI_OPERATOR(layernorm)

void add_rmsnorm(In<"x"> x, In<"residual"> residual, In<"weight"> weight, Out<"residual_out"> sum,
                 Result out, Float<"eps"> eps, Float<"weight_offset"> offset,
                 CurrentStream stream) {
  spotweld::add_rmsnorm(x, residual, weight, eps, offset, sum, out, stream);
}
SPOTWELD_FFI_OPERATOR(add_rmsnorm)

void add_layernorm(In<"x"> x, In<"residual"> residual, In<"weight"> weight, OptionalIn<"bias"> bias,
                   Out<"residual_out"> sum, Result out, Float<"eps"> eps, CurrentStream stream) {
  spotweld::add_layernorm(x, residual, weight, bias, eps, sum, out, stream);
}
SPOTWELD_FFI_OPERATOR(add_layernorm)

ResidualSum residual_sum(In<"x"> x, OptionalIn<"residual"> residual, OptionalIn<"gate"> gate,
                         OptionalIn<"gate_bias"> gate_bias, OptionalIn<"input_scale"> input_scale) {
  return {x, residual, gate, gate_bias, input_scale};
}

Modulation modulation(OptionalIn<"weight"> weight, OptionalIn<"bias"> bias,
                      OptionalIn<"scale"> scale, OptionalIn<"scale_bias"> scale_bias,
                      OptionalIn<"shift"> shift, OptionalIn<"shift_bias"> shift_bias) {
  return {weight, bias, scale, scale_bias, shift, shift_bias};
}

void modulated_layernorm(Composite<residual_sum> terms, Composite<modulation> affine,
                         OptionalOut<"residual_out"> sum, Result out, Float<"eps"> eps,
                         CurrentStream stream) {
  spotweld::modulated_layernorm(terms, affine, eps, sum, out, stream);
}
SPOTWELD_FFI_OPERATOR(modulated_layernorm)

void gated_residual(Composite<residual_sum> terms, Out<"out"> out, CurrentStream stream) {
  spotweld::gated_residual(terms, out, stream);
}
SPOTWELD_FFI_OPERATOR(gated_residual)

}  // namespace spotweld::ffi
