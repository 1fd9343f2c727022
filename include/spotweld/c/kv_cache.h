/* The paged cache of keys and values that spotweld_paged_attention reads. kv_cache.hpp has the
 * details. */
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

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
