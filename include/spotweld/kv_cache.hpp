// The paged cache of keys and values that paged_attention() reads, and the operator that writes it.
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

/// Writes each token's keys and values to its slot of the cache.
///
/// `k` is [T, kv_heads, D] or [B, S, kv_heads, D], and `v` is the same with Dv. Both are float32,
/// float16 or bfloat16. The cache has their dtype, or is E4M3 and gets the codes that quantize()
/// makes with its scales.
///
/// `slots` is int32 or int64 of shape [T] or [B, S], and holds page * page_size + the place in the
/// page. A token with a negative slot is padding, and is skipped. A slot past the end of the cache
/// is an error, which is deferred on a GPU (see check.hpp). A slot that several tokens name gets
/// any mix of them.
SPOTWELD_API void write_kv_cache(const TensorView& k, const TensorView& v, const KvCache& cache,
                                 const TensorView& slots, Stream stream = nullptr);

}  // namespace spotweld
