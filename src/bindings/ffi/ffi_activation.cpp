#include "bindings/ffi/ffi.hpp"

namespace spotweld::ffi {
namespace {

void gelu(Tensor x, OptionalTensor static_scale, OptionalTensor global_scale, Tensor out,
          OptionalTensor out_scale, OptionalTensor scratch, SchemeText scheme, std::int64_t form) {
  const Call call("gelu");
  const TensorView input = call.view("x", x);
  spotweld::gelu(input, static_cast<GeluForm>(form),
                 call.output({static_scale, global_scale, out, out_scale, scratch, scheme}),
                 stream_of(x));
}

void swiglu(Tensor x, OptionalTensor static_scale, OptionalTensor global_scale, Tensor out,
            OptionalTensor out_scale, OptionalTensor scratch, SchemeText scheme, std::int64_t dim) {
  const Call call("swiglu");
  const TensorView input = call.view("x", x);
  spotweld::swiglu(input, dim,
                   call.output({static_scale, global_scale, out, out_scale, scratch, scheme}),
                   stream_of(x));
}

void geglu(Tensor x, OptionalTensor static_scale, OptionalTensor global_scale, Tensor out,
           OptionalTensor out_scale, OptionalTensor scratch, SchemeText scheme, std::int64_t dim,
           std::int64_t form) {
  const Call call("geglu");
  const TensorView input = call.view("x", x);
  spotweld::geglu(input, dim, static_cast<GeluForm>(form),
                  call.output({static_scale, global_scale, out, out_scale, scratch, scheme}),
                  stream_of(x));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(gelu)
SPOTWELD_FFI_EXPORT(swiglu)
SPOTWELD_FFI_EXPORT(geglu)
