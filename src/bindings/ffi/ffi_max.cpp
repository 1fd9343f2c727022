// The bindings that only spotweld.compat.max uses.
#include "bindings/ffi/export.hpp"
#include "gemm/scaled_mm.hpp"
#include "quant/max_compat.hpp"

namespace spotweld::ffi {

void zero_scale_global_kernel(Out<"scale", "float32"> scale, CurrentStream stream) {
  zero_scale(scale, stream);
}
SPOTWELD_FFI_OPERATOR(zero_scale_global_kernel)

void spread_scale(In<"scale"> scale, Out<"scales"> scales, CurrentStream stream) {
  spotweld::spread_scale(scale, scales, stream);
}
SPOTWELD_FFI_OPERATOR_NAMED(spread_scale, "quantize_tensor_dynamic_scaled_fp8")

void max_reduction_scale_kernel(In<"input"> x, Out<"scale", "float32"> scale,
                                SchemeIn<"scheme"> scheme, CurrentStream stream) {
  max_reduce_scale(x, scheme, scale, stream);
}
SPOTWELD_FFI_OPERATOR(max_reduction_scale_kernel)

void convert_e4m3fn_to_e4m3fnuz(In<"input", "float8_e4m3fn"> codes,
                                Out<"out", "float8_e4m3fnuz"> out, CurrentStream stream) {
  codes_to_e4m3fnuz(codes, out, stream);
}
SPOTWELD_FFI_OPERATOR(convert_e4m3fn_to_e4m3fnuz)

void naive_scaled_mm(QuantizedIn<"a"> a, QuantizedIn<"b"> b, Out<"out"> out, CurrentStream stream) {
  spotweld::naive_scaled_mm(a, b, out, stream);
}
SPOTWELD_FFI_OPERATOR(naive_scaled_mm)

void naive_grouped_scaled_mm(QuantizedIn<"a"> a, QuantizedIn<"b"> b,
                             In<"offsets", kIndices> offsets, In<"expert_ids", kIndices> ids,
                             Out<"out"> out, CurrentStream stream) {
  spotweld::naive_grouped_scaled_mm(a, b, offsets, ids, out, stream);
}
SPOTWELD_FFI_OPERATOR(naive_grouped_scaled_mm)

}  // namespace spotweld::ffi
