#include "bindings/c/capi_call.hpp"
#include "spotweld/dsa.hpp"

using namespace spotweld;
using namespace spotweld::capi;

static_assert(SPOTWELD_DSA_ROPE_WIDTH == dsa::kRopeWidth);

SpotweldStatus spotweld_latent_write(const SpotweldTensor* kv, const SpotweldTensor* rope,
                                     const SpotweldTensor* weight, const SpotweldLatentCache* cache,
                                     const SpotweldTensor* slots, float eps,
                                     SpotweldStream stream) {
  return calling("latent_write", [&](Call call) {
    dsa::latent_write({call.view("kv", kv), call.optional_view("rope", rope)},
                      call.optional_view("weight", weight), call.latent_cache(cache),
                      call.view("slots", slots), eps, stream);
  });
}

SpotweldStatus spotweld_latent_gather(const SpotweldLatentCache* cache, const SpotweldTensor* slots,
                                      int64_t width, const SpotweldTensor* out,
                                      SpotweldStream stream) {
  return calling("latent_gather", [&](Call call) {
    dsa::latent_gather(call.latent_cache(cache), call.view("slots", slots), width,
                       call.view("out", out), stream);
  });
}
