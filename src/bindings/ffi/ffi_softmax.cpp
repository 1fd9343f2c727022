#include "bindings/ffi/ffi.hpp"

namespace spotweld::ffi {
namespace {

void softmax(Tensor x, OptionalTensor mask, Tensor out, std::int64_t dim) {
  const Call call("softmax");
  const TensorView input = call.view("x", x);
  spotweld::softmax(input, dim, call.view("mask", mask, "bool, float32 or that of x"),
                    call.view("out", out), stream_of(x));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(softmax)
