#include "bindings/c/capi_call.hpp"
#include "spotweld/norm.hpp"

using namespace spotweld;
using namespace spotweld::capi;

namespace {

ResidualSum sum_of(Call call, const SpotweldResidualSum* sum) {
  const SpotweldResidualSum& s = call.required("sum", sum);
  return {call.view("x", s.x), call.optional_view("residual", s.residual),
          call.optional_view("gate", s.gate), call.optional_view("gate_bias", s.gate_bias),
          call.optional_view("input_scale", s.input_scale)};
}

Modulation modulation_of(Call call, const SpotweldModulation* modulation) {
  const SpotweldModulation m = or_defaults(modulation);
  return {call.optional_view("weight", m.weight), call.optional_view("bias", m.bias),
          call.optional_view("scale", m.scale),   call.optional_view("scale_bias", m.scale_bias),
          call.optional_view("shift", m.shift),   call.optional_view("shift_bias", m.shift_bias)};
}

}  // namespace

SpotweldStatus spotweld_rmsnorm(const SpotweldTensor* x, const SpotweldTensor* weight, float eps,
                                float weight_offset, const SpotweldOutput* out,
                                SpotweldStream stream) {
  return calling("rmsnorm", [&](Call call) {
    rmsnorm(call.view("x", x), call.view("weight", weight), eps, weight_offset, call.output(out),
            stream);
  });
}

SpotweldStatus spotweld_layernorm(const SpotweldTensor* x, const SpotweldTensor* weight,
                                  const SpotweldTensor* bias, float eps, const SpotweldOutput* out,
                                  SpotweldStream stream) {
  return calling("layernorm", [&](Call call) {
    layernorm(call.view("x", x), call.view("weight", weight), call.optional_view("bias", bias), eps,
              call.output(out), stream);
  });
}

SpotweldStatus spotweld_add_rmsnorm(const SpotweldTensor* x, const SpotweldTensor* residual,
                                    const SpotweldTensor* weight, float eps, float weight_offset,
                                    const SpotweldTensor* residual_out, const SpotweldOutput* out,
                                    SpotweldStream stream) {
  return calling("add_rmsnorm", [&](Call call) {
    add_rmsnorm(call.view("x", x), call.view("residual", residual), call.view("weight", weight),
                eps, weight_offset, call.view("residual_out", residual_out), call.output(out),
                stream);
  });
}

SpotweldStatus spotweld_add_layernorm(const SpotweldTensor* x, const SpotweldTensor* residual,
                                      const SpotweldTensor* weight, const SpotweldTensor* bias,
                                      float eps, const SpotweldTensor* residual_out,
                                      const SpotweldOutput* out, SpotweldStream stream) {
  return calling("add_layernorm", [&](Call call) {
    add_layernorm(call.view("x", x), call.view("residual", residual), call.view("weight", weight),
                  call.optional_view("bias", bias), eps, call.view("residual_out", residual_out),
                  call.output(out), stream);
  });
}

SpotweldStatus spotweld_modulated_layernorm(const SpotweldResidualSum* sum,
                                            const SpotweldModulation* modulation, float eps,
                                            const SpotweldTensor* residual_out,
                                            const SpotweldOutput* out, SpotweldStream stream) {
  return calling("modulated_layernorm", [&](Call call) {
    modulated_layernorm(sum_of(call, sum), modulation_of(call, modulation), eps,
                        call.optional_view("residual_out", residual_out), call.output(out), stream);
  });
}

SpotweldStatus spotweld_gated_residual(const SpotweldResidualSum* sum, const SpotweldTensor* out,
                                       SpotweldStream stream) {
  return calling("gated_residual", [&](Call call) {
    gated_residual(sum_of(call, sum), call.view("out", out), stream);
  });
}
