#include "bindings/ffi.hpp"

namespace spotweld::ffi {
namespace {

void quantize(Tensor x, OptionalTensor static_scale, OptionalTensor global_scale, Tensor out,
              Tensor out_scale, std::int64_t scheme) {
  const Call call("quantize");
  const TensorView input = call.view("x", x);
  spotweld::quantize(
      input,
      call.quantized_output({static_scale, global_scale, out, out_scale, scheme}, kOwnScaleNames),
      stream_of(x));
}

void dequantize(Tensor data, Tensor scale, OptionalTensor global_scale, Tensor out,
                std::int64_t scheme) {
  const Call call("dequantize");
  const QuantizedView q{call.view("q.data", data, kQuantizedPart),
                        call.view("q.scale", scale, kQuantizedPart), call.scheme(scheme),
                        call.view("q.global_scale", global_scale)};
  spotweld::dequantize(q, call.view("out", out), stream_of(data));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(quantize)
SPOTWELD_FFI_EXPORT(dequantize)
