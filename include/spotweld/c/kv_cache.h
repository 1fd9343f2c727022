/* The paged cache of keys and values that spotweld_paged_attention reads, and the function that
 * writes it. kv_cache.hpp has the details. */
#ifndef SPOTWELD_C_KV_CACHE_H
#define SPOTWELD_C_KV_CACHE_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

/** The scale of an E4M3 cache's keys or values: a stored code times it is the key or the value. For
 * other caches, set neither member. */
typedef struct SpotweldCacheScale {
  float number; /**< 0 stands for 1. */
  /** Optional, and used instead of `number`: float32, with one element or one for each KV head. */
  const SpotweldTensor* tensor;
} SpotweldCacheScale;

/** Views of a paged cache, as float32, float16, bfloat16 or E4M3. Any page size and any strides
 * work. */
typedef struct SpotweldKvCache {
  SpotweldTensor k; /**< [pages, page_size, kv_heads, D]. */
  SpotweldTensor v; /**< [pages, page_size, kv_heads, Dv]. */
  SpotweldCacheScale k_scale;
  SpotweldCacheScale v_scale;
} SpotweldKvCache;

/** Writes each token's keys and values to its slot of the cache, which has their dtype or is E4M3.
 *
 * `k` is [T, kv_heads, D] or [B, S, kv_heads, D], and `v` is the same with Dv. `slots` is int32 or
 * int64 of shape [T] or [B, S], and holds page * page_size + the place in the page. A negative slot
 * is padding, and one past the end of the cache is an error (see spotweld_check). */
SpotweldStatus spotweld_write_kv_cache(const SpotweldTensor* k, const SpotweldTensor* v,
                                       const SpotweldKvCache* cache, const SpotweldTensor* slots,
                                       SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
