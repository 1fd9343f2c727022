#include "bindings/ffi/export.hpp"
#include "gemm/scaled_mm.hpp"

namespace spotweld::ffi {

Epilogue epilogue(OptionalIn<"bias"> bias, OptionalIn<"residual"> residual,
                  Enum<"activation", Activation> activation) {
  return {bias, activation, residual};
}

void linear(In<"x"> x, In<"weight"> weight, Composite<epilogue> fused, Out<"out"> out,
            CurrentStream stream) {
  spotweld::linear(x, weight, fused, out, stream);
}
SPOTWELD_FFI_OPERATOR(linear)

std::int64_t gated_linear(In<"x"> x, In<"weight"> weight, Enum<"activation", Activation> activation,
                          Out<"out"> out, CurrentStream stream, ScratchOrQuery scratch) {
  if (!scratch) return gated_linear_scratch_bytes(x, weight, out, stream);
  spotweld::gated_linear(x, weight, activation, out, *scratch, stream);
  return 0;
}
SPOTWELD_FFI_OPERATOR(gated_linear)

void scaled_mm(QuantizedIn<"a"> a, QuantizedIn<"b"> b, Composite<epilogue> fused, Result out,
               Enum<"dtype", DType> dtype, CurrentStream stream) {
  if (const auto* plain = std::get_if<TensorView>(&out)) {
    return spotweld::scaled_mm(a, b, fused, *plain, stream);
  }
  spotweld::scaled_mm(a, b, fused, dtype, std::get<QuantizedOutput>(out), stream);
}
SPOTWELD_FFI_OPERATOR(scaled_mm)

std::int64_t gated_scaled_mm(QuantizedIn<"a"> a, QuantizedIn<"b"> b,
                             Enum<"activation", Activation> activation, Result out,
                             Enum<"dtype", DType> dtype, CurrentStream stream,
                             ScratchOrQuery scratch) {
  if (!scratch) return gated_scaled_mm_scratch_bytes(a, b, dtype, out, stream);
  spotweld::gated_scaled_mm(a, b, activation, dtype, out, *scratch, stream);
  return 0;
}
SPOTWELD_FFI_OPERATOR(gated_scaled_mm)

void grouped_scaled_mm(QuantizedIn<"a"> a, QuantizedIn<"b"> b, In<"offsets", kIndices> offsets,
                       In<"expert_ids", kIndices> ids, Out<"out"> out,
                       Bool<"out_is_new"> out_is_new, CurrentStream stream) {
  const auto multiply = out_is_new ? grouped_scaled_mm_into_new : spotweld::grouped_scaled_mm;
  multiply(a, b, offsets, ids, out, stream);
}
SPOTWELD_FFI_OPERATOR(grouped_scaled_mm)

}  // namespace spotweld::ffi
