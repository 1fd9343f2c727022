/* The latent cache: the paged FP8 KV cache of DeepSeek sparse attention (DSA). It holds one vector
 * for each token, the latent, which serves all heads as both key and value. dsa.hpp has the byte
 * layouts and the rounding rules.
 *
 * `slots` is int32 or int64, and a slot is `page * page_size + offset`. A negative slot is
 * padding. A slot past the end of the cache is an error (see spotweld_check). */
#ifndef SPOTWELD_C_DSA_H
#define SPOTWELD_C_DSA_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

/** The number of RoPE values in an entry that has them. */
enum { SPOTWELD_DSA_ROPE_WIDTH = 64 };

typedef struct SpotweldLatentCache {
  /** [pages, page_size, entry bytes] or [slots, entry bytes], as uint8 or E4M3. For latents of D
   * values, an entry has D bytes, D + 64 with RoPE values, or D + D / 32 + 128 with RoPE values
   * and scales of its own. With that last layout, set neither of the scales below. */
  SpotweldTensor entries;
  float scale;                        /**< The scale of all codes. 0 stands for 1. */
  const SpotweldTensor* scale_tensor; /**< Optional: one float32, used instead of `scale`. */
} SpotweldLatentCache;

/** Normalizes each token's latent as kv / sqrt(mean(kv^2) + eps) * weight, and quantizes it
 * straight from FP32 into the token's slot. A negative slot writes nothing.
 *
 * `kv` is [..., D], as float32, float16 or bfloat16, and `slots` is [...]. `rope` is optional, and
 * is [..., 64] in the dtype of kv. `weight` is [D], in that dtype or float32. It is optional too,
 * and without it the norm is skipped. */
SpotweldStatus spotweld_latent_write(const SpotweldTensor* kv, const SpotweldTensor* rope,
                                     const SpotweldTensor* weight, const SpotweldLatentCache* cache,
                                     const SpotweldTensor* slots, float eps, SpotweldStream stream);

/** Decodes the cache's entries at `slots` into `out`. `width` is D, the width of the latents. `out`
 * is [..., width], or [..., width + 64] to get the RoPE values too, as float32, float16 or
 * bfloat16. A negative slot gives zeros. */
SpotweldStatus spotweld_latent_gather(const SpotweldLatentCache* cache, const SpotweldTensor* slots,
                                      int64_t width, const SpotweldTensor* out,
                                      SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
