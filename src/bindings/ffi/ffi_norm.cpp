#include "bindings/ffi/ffi.hpp"

namespace spotweld::ffi {
namespace {

void rmsnorm(Tensor x, Tensor weight, OptionalTensor static_scale, OptionalTensor global_scale,
             Tensor out, OptionalTensor out_scale, OptionalTensor scratch, SchemeText scheme,
             double eps, double weight_offset) {
  const Call call("rmsnorm");
  const TensorView input = call.view("x", x);
  spotweld::rmsnorm(input, call.view("weight", weight), static_cast<float>(eps),
                    static_cast<float>(weight_offset),
                    call.output({static_scale, global_scale, out, out_scale, scratch, scheme}),
                    stream_of(x));
}

void layernorm(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor static_scale,
               OptionalTensor global_scale, Tensor out, OptionalTensor out_scale,
               OptionalTensor scratch, SchemeText scheme, double eps) {
  const Call call("layernorm");
  const TensorView input = call.view("x", x);
  spotweld::layernorm(
      input, call.view("weight", weight), call.view("bias", bias), static_cast<float>(eps),
      call.output({static_scale, global_scale, out, out_scale, scratch, scheme}), stream_of(x));
}

void add_rmsnorm(Tensor x, Tensor residual, Tensor weight, Tensor residual_out,
                 OptionalTensor static_scale, OptionalTensor global_scale, Tensor out,
                 OptionalTensor out_scale, OptionalTensor scratch, SchemeText scheme, double eps,
                 double weight_offset) {
  const Call call("add_rmsnorm");
  const TensorView input = call.view("x", x);
  spotweld::add_rmsnorm(
      input, call.view("residual", residual), call.view("weight", weight), static_cast<float>(eps),
      static_cast<float>(weight_offset), call.view("residual_out", residual_out),
      call.output({static_scale, global_scale, out, out_scale, scratch, scheme}), stream_of(x));
}

void add_layernorm(Tensor x, Tensor residual, Tensor weight, OptionalTensor bias,
                   Tensor residual_out, OptionalTensor static_scale, OptionalTensor global_scale,
                   Tensor out, OptionalTensor out_scale, OptionalTensor scratch, SchemeText scheme,
                   double eps) {
  const Call call("add_layernorm");
  const TensorView input = call.view("x", x);
  spotweld::add_layernorm(
      input, call.view("residual", residual), call.view("weight", weight), call.view("bias", bias),
      static_cast<float>(eps), call.view("residual_out", residual_out),
      call.output({static_scale, global_scale, out, out_scale, scratch, scheme}), stream_of(x));
}

ResidualSum residual_sum(const Call& call, Tensor x, OptionalTensor residual, OptionalTensor gate,
                         OptionalTensor gate_bias, OptionalTensor input_scale) {
  return {call.view("x", x), call.view("residual", residual), call.view("gate", gate),
          call.view("gate_bias", gate_bias), call.view("input_scale", input_scale)};
}

void modulated_layernorm(Tensor x, OptionalTensor residual, OptionalTensor gate,
                         OptionalTensor gate_bias, OptionalTensor input_scale,
                         OptionalTensor weight, OptionalTensor bias, OptionalTensor scale,
                         OptionalTensor scale_bias, OptionalTensor shift, OptionalTensor shift_bias,
                         OptionalTensor residual_out, OptionalTensor static_scale,
                         OptionalTensor global_scale, Tensor out, OptionalTensor out_scale,
                         OptionalTensor scratch, SchemeText scheme, double eps) {
  const Call call("modulated_layernorm");
  const ResidualSum sum = residual_sum(call, x, residual, gate, gate_bias, input_scale);
  const Modulation modulation{call.view("weight", weight), call.view("bias", bias),
                              call.view("scale", scale),   call.view("scale_bias", scale_bias),
                              call.view("shift", shift),   call.view("shift_bias", shift_bias)};
  spotweld::modulated_layernorm(
      sum, modulation, static_cast<float>(eps), call.view("residual_out", residual_out),
      call.output({static_scale, global_scale, out, out_scale, scratch, scheme}), stream_of(x));
}

void gated_residual(Tensor x, OptionalTensor residual, OptionalTensor gate,
                    OptionalTensor gate_bias, OptionalTensor input_scale, Tensor out) {
  const Call call("gated_residual");
  const ResidualSum sum = residual_sum(call, x, residual, gate, gate_bias, input_scale);
  spotweld::gated_residual(sum, call.view("out", out), stream_of(x));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(rmsnorm)
SPOTWELD_FFI_EXPORT(layernorm)
SPOTWELD_FFI_EXPORT(add_rmsnorm)
SPOTWELD_FFI_EXPORT(add_layernorm)
SPOTWELD_FFI_EXPORT(modulated_layernorm)
SPOTWELD_FFI_EXPORT(gated_residual)
