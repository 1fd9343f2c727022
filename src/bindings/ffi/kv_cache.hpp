// The parameters of a binding that reads or writes a paged cache of keys and values.
#pragma once

#include "bindings/ffi/parameters.hpp"
#include "spotweld/kv_cache.hpp"

namespace spotweld::ffi {

inline constexpr Text kCacheDTypes = "float32, float16, bfloat16 or float8_e4m3fn";

/// A scale comes as a tensor or None, and as the number for None.
template <Text kName>
std::variant<float, TensorView> cache_scale(OptionalIn<kName, "float32"> tensor,
                                            Float<kName> number) {
  if (tensor) return *tensor;
  return number.value;
}

/// `Keys` and `Values` are both an In or both an Out.
template <class Keys, class Values>
KvCache kv_cache(Keys k, Values v, Composite<cache_scale<"k_scale">> k_scale,
                 Composite<cache_scale<"v_scale">> v_scale) {
  return {k, v, k_scale, v_scale};
}

using KvCacheIn = Composite<kv_cache<In<"k_cache", kCacheDTypes>, In<"v_cache", kCacheDTypes>>>;
using KvCacheOut = Composite<kv_cache<Out<"k_cache", kCacheDTypes>, Out<"v_cache", kCacheDTypes>>>;

}  // namespace spotweld::ffi
