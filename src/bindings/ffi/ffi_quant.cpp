#include "bindings/ffi/export.hpp"
#include "quant/global_scale.hpp"
#include "quant/max_compat.hpp"

namespace spotweld::ffi {

void quantize(In<"x"> x, OptionalIn<"scale", kQuantizedPart> static_scale,
              OptionalIn<"global_scale"> global_scale, Out<"out.data", kQuantizedPart> data,
              Out<"out.scale", kQuantizedPart> scale, SchemeIn<"scheme"> scheme,
              Bool<"rounds_maxima"> rounds_maxima, CurrentStream stream) {
  const auto run = rounds_maxima ? quantize_rounding_amax : spotweld::quantize;
  run(x, {{data, scale, scheme, global_scale}, static_scale}, stream);
}
SPOTWELD_FFI_OPERATOR(quantize)

void quantize_nvfp4(In<"x"> x, Out<"out.global_scale", "float32"> global_scale,
                    Out<"out.data", kQuantizedPart> data, Out<"out.scale", kQuantizedPart> scale,
                    CurrentStream stream) {
  quantize_deriving_global_scale(x, {data, scale, kNvfp4, global_scale}, stream);
}
SPOTWELD_FFI_OPERATOR_NAMED(quantize_nvfp4, "quantize")

void dequantize(QuantizedIn<"q"> q, Out<"out"> out, CurrentStream stream) {
  spotweld::dequantize(q, out, stream);
}
SPOTWELD_FFI_OPERATOR(dequantize)

void to_e4m3fnuz(QuantizedIn<"q"> q, Out<"out.data", kQuantizedPart> data,
                 Out<"out.scale", kQuantizedPart> scale, SchemeIn<"out.scheme"> scheme,
                 CurrentStream stream) {
  spotweld::to_e4m3fnuz(q, {data, scale, scheme}, stream);
}
SPOTWELD_FFI_OPERATOR(to_e4m3fnuz)

}  // namespace spotweld::ffi
