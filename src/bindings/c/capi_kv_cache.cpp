#include "bindings/c/capi_call.hpp"
#include "spotweld/kv_cache.hpp"

using namespace spotweld;
using namespace spotweld::capi;

SpotweldStatus spotweld_write_kv_cache(const SpotweldTensor* k, const SpotweldTensor* v,
                                       const SpotweldKvCache* cache, const SpotweldTensor* slots,
                                       SpotweldStream stream) {
  return calling("write_kv_cache", [&](Call call) {
    write_kv_cache(call.view("k", k), call.view("v", v), call.kv_cache(cache),
                   call.view("slots", slots), stream);
  });
}
