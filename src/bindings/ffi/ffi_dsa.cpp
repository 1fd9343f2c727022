#include "bindings/ffi/ffi_dsa.hpp"

namespace spotweld::ffi {
namespace {

void latent_write(Tensor kv, Tensor cache, Tensor slots, OptionalTensor weight, OptionalTensor rope,
                  OptionalTensor scale_tensor, double eps, double scale) {
  const Call call("latent_write");
  dsa::latent_write({call.view("kv", kv), call.view("rope", rope)}, call.view("weight", weight),
                    cache_of(call, cache, scale_tensor, scale),
                    call.view("slots", slots, "int32 or int64"), static_cast<float>(eps),
                    stream_of(kv));
}

void latent_gather(Tensor slots, Tensor cache, OptionalTensor scale_tensor, Tensor out,
                   std::int64_t width, double scale) {
  const Call call("latent_gather");
  dsa::latent_gather(cache_of(call, cache, scale_tensor, scale),
                     call.view("slots", slots, "int32 or int64"), width, call.view("out", out),
                     stream_of(slots));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(latent_write)
SPOTWELD_FFI_EXPORT(latent_gather)
