// The paged cache of keys and values that paged_attention() reads.
#pragma once

#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Views of a paged cache. Any page size and any strides work, so the keys and the values may be
/// parts of one buffer, with the heads before or after the tokens.
struct KvCache {
  /// [pages, page_size, kv_heads, D] and [pages, page_size, kv_heads, Dv]. Both are float32,
  /// float16, bfloat16 or E4M3.
  TensorView k, v;
  /// A stored E4M3 code times its scale is the key or the value. For other caches these stay 1.
  ///
  /// A tensor is float32, with one element or one for each KV head. A scale must be positive and
  /// finite. The error for one inside a tensor is deferred on a GPU (see check.hpp).
  std::variant<float, TensorView> k_scale = 1.0F, v_scale = 1.0F;
};

}  // namespace spotweld
