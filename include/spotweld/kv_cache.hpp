// The paged cache of keys and values that paged_attention() reads.
#pragma once

#include <optional>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Views of a paged cache. Any page size and any strides work, so the keys and the values may be
/// parts of one buffer, with the heads before or after the tokens.
struct KvCache {
  /// [pages, page_size, kv_heads, D] and [pages, page_size, kv_heads, Dv]. Both are float32,
  /// float16, bfloat16 or E4M3.
  TensorView k, v;
  /// For an E4M3 cache only: float32, with one element or one for each KV head. A stored code times
  /// its scale is the key or the value. An absent scale is 1. A scale that is not positive and
  /// finite is an error, which is deferred on a GPU (see check.hpp).
  std::optional<TensorView> k_scale = {}, v_scale = {};
};

}  // namespace spotweld
