#include <algorithm>
#include <variant>

#include "bindings/c/capi_call.hpp"
#include "quant/encoded_rows.hpp"

using namespace spotweld;
using namespace spotweld::capi;

namespace {

SpotweldShape shape_of(const Dims& dims) {
  SpotweldShape shape{dims.rank(), {}};
  std::copy(dims.begin(), dims.end(), shape.sizes);
  return shape;
}

}  // namespace

SpotweldStatus spotweld_data_shape(const SpotweldShape* shape, const SpotweldScheme* scheme,
                                   SpotweldShape* result) {
  return calling("data_shape", [&](Call call) {
    call.required("result", result) =
        shape_of(data_shape(call.shape("shape", shape), call.scheme("scheme", scheme)));
  });
}

SpotweldStatus spotweld_scale_shape(const SpotweldShape* shape, const SpotweldScheme* scheme,
                                    SpotweldShape* result) {
  return calling("scale_shape", [&](Call call) {
    call.required("result", result) =
        shape_of(scale_shape(call.shape("shape", shape), call.scheme("scheme", scheme)));
  });
}

SpotweldStatus spotweld_output_scratch_bytes(const SpotweldShape* shape, SpotweldDType dtype,
                                             const SpotweldOutput* out, size_t* bytes) {
  return calling("output_scratch_bytes", [&](Call call) {
    const std::size_t plain_bytes = call.bytes(shape, dtype);
    const Output output = call.output(out);
    const auto* quantized = std::get_if<QuantizedOutput>(&output);
    call.required("bytes", bytes) =
        quantized && derives_scales_across_rows(*quantized) ? plain_bytes : 0;
  });
}

SpotweldStatus spotweld_derive_global_scale(const SpotweldTensor* x, const SpotweldTensor* out,
                                            SpotweldStream stream) {
  return calling("derive_global_scale", [&](Call call) {
    derive_global_scale(call.view("x", x), call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_quantize(const SpotweldTensor* x, const SpotweldOutput* out,
                                 SpotweldStream stream) {
  return calling("quantize", [&](Call call) {
    quantize(call.view("x", x), call.quantized_output(out), stream);
  });
}

SpotweldStatus spotweld_dequantize(const SpotweldQuantized* q, const SpotweldTensor* out,
                                   SpotweldStream stream) {
  return calling("dequantize", [&](Call call) {
    dequantize(call.quantized("q", q), call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_to_e4m3fnuz(const SpotweldQuantized* q, const SpotweldQuantized* out,
                                    SpotweldStream stream) {
  return calling("to_e4m3fnuz", [&](Call call) {
    to_e4m3fnuz(call.quantized("q", q), call.quantized("out", out), stream);
  });
}
