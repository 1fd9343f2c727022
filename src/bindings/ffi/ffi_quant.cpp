#include "bindings/ffi/ffi.hpp"
#include "quant/global_scale.hpp"
#include "quant/max_rules.hpp"

namespace spotweld::ffi {
namespace {

void quantize(Tensor x, OptionalTensor static_scale, OptionalTensor global_scale, Tensor out,
              Tensor out_scale, SchemeText scheme, bool rounds_maxima) {
  const Call call("quantize");
  const TensorView input = call.view("x", x);
  (rounds_maxima ? quantize_rounding_maxima : spotweld::quantize)(
      input,
      call.quantized_output({static_scale, global_scale, out, out_scale, {}, scheme},
                            kOwnScaleNames),
      stream_of(x));
}

void quantize_nvfp4(Tensor x, Tensor global_scale, Tensor out, Tensor out_scale) {
  const Call call("quantize");
  const TensorView input = call.view("x", x);
  quantize_deriving_global_scale(input,
                                 {call.view("out.data", out, kQuantizedPart),
                                  call.view("out.scale", out_scale, kQuantizedPart), kNvfp4,
                                  call.view("out.global_scale", global_scale, "float32")},
                                 stream_of(x));
}

void dequantize(Tensor data, Tensor scale, OptionalTensor global_scale, Tensor out,
                SchemeText scheme) {
  const Call call("dequantize");
  const QuantizedView q{call.view("q.data", data, kQuantizedPart),
                        call.view("q.scale", scale, kQuantizedPart), call.scheme(scheme),
                        call.view("q.global_scale", global_scale)};
  spotweld::dequantize(q, call.view("out", out), stream_of(data));
}

void to_e4m3fnuz(Tensor data, Tensor scale, Tensor out, Tensor out_scale, SchemeText scheme,
                 SchemeText out_scheme) {
  const Call call("to_e4m3fnuz");
  const QuantizedView q{call.view("q.data", data, kQuantizedPart),
                        call.view("q.scale", scale, kQuantizedPart), call.scheme(scheme)};
  spotweld::to_e4m3fnuz(
      q,
      {call.view("out.data", out, kQuantizedPart),
       call.view("out.scale", out_scale, kQuantizedPart), call.scheme(out_scheme)},
      stream_of(data));
}

void zero_scale_global_kernel(Tensor scale) {
  zero_scale(Call("zero_scale_global_kernel").view("scale", scale, "float32"), stream_of(scale));
}

void spread_scale(Tensor scale, Tensor scales) {
  const Call call("quantize_tensor_dynamic_scaled_fp8");
  spotweld::spread_scale(call.view("scale", scale), call.view("scales", scales), stream_of(scale));
}

void max_reduction_scale_kernel(Tensor input, Tensor scale, SchemeText scheme) {
  const Call call("max_reduction_scale_kernel");
  const TensorView x = call.view("input", input);
  raise_scale(x, call.scheme(scheme), call.view("scale", scale, "float32"), stream_of(input));
}

void convert_e4m3fn_to_e4m3fnuz(Tensor input, Tensor out) {
  const Call call("convert_e4m3fn_to_e4m3fnuz");
  const TensorView codes = call.view("input", input, "float8_e4m3fn");
  codes_to_e4m3fnuz(codes, call.view("out", out, "float8_e4m3fnuz"), stream_of(input));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(quantize)
SPOTWELD_FFI_EXPORT(quantize_nvfp4)
SPOTWELD_FFI_EXPORT(dequantize)
SPOTWELD_FFI_EXPORT(to_e4m3fnuz)
SPOTWELD_FFI_EXPORT(zero_scale_global_kernel)
SPOTWELD_FFI_EXPORT(spread_scale)
SPOTWELD_FFI_EXPORT(max_reduction_scale_kernel)
SPOTWELD_FFI_EXPORT(convert_e4m3fn_to_e4m3fnuz)
