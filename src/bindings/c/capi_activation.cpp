#include "bindings/c/capi_call.hpp"
#include "spotweld/activation.hpp"
#include "spotweld/softmax.hpp"

using namespace spotweld;
using namespace spotweld::capi;

namespace {

GeluForm form_of(Call call, SpotweldGeluForm form) {
  return call.choice("form", "", form, GeluForm::kTanh);
}

}  // namespace

SpotweldStatus spotweld_gelu(const SpotweldTensor* x, SpotweldGeluForm form,
                             const SpotweldOutput* out, SpotweldStream stream) {
  return calling("gelu", [&](Call call) {
    gelu(call.view("x", x), form_of(call, form), call.output(out), stream);
  });
}

SpotweldStatus spotweld_swiglu(const SpotweldTensor* x, int64_t dim, const SpotweldOutput* out,
                               SpotweldStream stream) {
  return calling("swiglu",
                 [&](Call call) { swiglu(call.view("x", x), dim, call.output(out), stream); });
}

SpotweldStatus spotweld_geglu(const SpotweldTensor* x, int64_t dim, SpotweldGeluForm form,
                              const SpotweldOutput* out, SpotweldStream stream) {
  return calling("geglu", [&](Call call) {
    geglu(call.view("x", x), dim, form_of(call, form), call.output(out), stream);
  });
}

SpotweldStatus spotweld_softmax(const SpotweldTensor* x, int64_t dim, const SpotweldTensor* mask,
                                const SpotweldTensor* out, SpotweldStream stream) {
  return calling("softmax", [&](Call call) {
    softmax(call.view("x", x), dim, call.optional_view("mask", mask), call.view("out", out),
            stream);
  });
}
