#include "bindings/ffi.hpp"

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

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(linear)
