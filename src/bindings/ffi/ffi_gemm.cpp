#include "bindings/ffi/ffi.hpp"
#include "gemm/scaled_mm.hpp"
#include "gemm/scaled_operands.hpp"

namespace spotweld::ffi {
namespace {

void linear(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor residual, Tensor out,
            std::int64_t activation) {
  const Call call("linear");
  const TensorView input = call.view("x", x);
  const TensorView weights = call.view("weight", weight);
  const Epilogue epilogue = {call.view("bias", bias), static_cast<Activation>(activation),
                             call.view("residual", residual)};
  spotweld::linear(input, weights, epilogue, call.view("out", out), stream_of(x));
}

QuantizedView operand(const Call& call, const OperandNames& names, Tensor data, Tensor scale,
                      OptionalTensor global_scale, SchemeText scheme) {
  return {call.view(names.data, data, kQuantizedPart),
          call.view(names.scale, scale, kQuantizedPart), call.scheme(scheme),
          call.view(names.global_scale, global_scale)};
}

void scaled_mm(Tensor a_data, Tensor a_scale, Tensor b_data, Tensor b_scale,
               OptionalTensor a_global_scale, OptionalTensor b_global_scale, OptionalTensor bias,
               OptionalTensor residual, OptionalTensor static_scale, OptionalTensor global_scale,
               Tensor out, OptionalTensor out_scale, OptionalTensor scratch, SchemeText a_scheme,
               SchemeText b_scheme, SchemeText scheme, std::int64_t activation,
               std::int64_t dtype) {
  const Call call("scaled_mm");
  const QuantizedView a = operand(call, kNamesOfA, a_data, a_scale, a_global_scale, a_scheme);
  const QuantizedView b = operand(call, kNamesOfB, b_data, b_scale, b_global_scale, b_scheme);
  const Epilogue epilogue = {call.view("bias", bias), static_cast<Activation>(activation),
                             call.view("residual", residual)};
  const Output result = call.output({static_scale, global_scale, out, out_scale, scratch, scheme});
  if (const auto* plain = std::get_if<TensorView>(&result)) {
    return spotweld::scaled_mm(a, b, epilogue, *plain, stream_of(a_data));
  }
  spotweld::scaled_mm(a, b, epilogue, static_cast<DType>(dtype), std::get<QuantizedOutput>(result),
                      stream_of(a_data));
}

void naive_scaled_mm(Tensor a_data, Tensor a_scale, Tensor b_data, Tensor b_scale,
                     OptionalTensor a_global_scale, OptionalTensor b_global_scale, Tensor out,
                     SchemeText a_scheme, SchemeText b_scheme) {
  const Call call("naive_scaled_mm");
  const QuantizedView a = operand(call, kNamesOfA, a_data, a_scale, a_global_scale, a_scheme);
  const QuantizedView b = operand(call, kNamesOfB, b_data, b_scale, b_global_scale, b_scheme);
  spotweld::naive_scaled_mm(a, b, call.view("out", out), stream_of(a_data));
}

void grouped_scaled_mm(Tensor a_data, Tensor a_scale, Tensor b_data, Tensor b_scale,
                       OptionalTensor a_global_scale, OptionalTensor b_global_scale, Tensor offsets,
                       Tensor expert_ids, Tensor out, SchemeText a_scheme, SchemeText b_scheme,
                       bool naive, bool out_is_new) {
  const Call call(naive ? "naive_grouped_scaled_mm" : "grouped_scaled_mm");
  const QuantizedView a = operand(call, kNamesOfA, a_data, a_scale, a_global_scale, a_scheme);
  const QuantizedView b = operand(call, kNamesOfB, b_data, b_scale, b_global_scale, b_scheme);
  const TensorView bounds = call.view("offsets", offsets, "int32 or int64");
  const TensorView ids = call.view("expert_ids", expert_ids, "int32 or int64");
  const auto multiply = naive        ? naive_grouped_scaled_mm
                        : out_is_new ? grouped_scaled_mm_into_new
                                     : spotweld::grouped_scaled_mm;
  multiply(a, b, bounds, ids, call.view("out", out), stream_of(a_data));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(linear)
SPOTWELD_FFI_EXPORT(scaled_mm)
SPOTWELD_FFI_EXPORT(naive_scaled_mm)
SPOTWELD_FFI_EXPORT(grouped_scaled_mm)
