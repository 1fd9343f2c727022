/* The paged FP8 cache of sparse latent attention (DSA). dsa.hpp has the full contracts. */
#ifndef SPOTWELD_C_DSA_H
#define SPOTWELD_C_DSA_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

/** The RoPE values in an entry that has them. */
enum { SPOTWELD_DSA_ROPE_WIDTH = 64 };

typedef struct SpotweldLatentCache {
  /** [pages, page_size, entry bytes] or [slots, entry bytes], as uint8 or E4M3. With latents D
   * wide, an entry has D, D + 64 or D + D / 32 + 128 bytes. The last kind has scales of its own. */
  SpotweldTensor entries;
  float scale;                        /**< The scale of all codes. 0 stands for 1. */
  const SpotweldTensor* scale_tensor; /**< Optional: one float32, in the place of `scale`. */
} SpotweldLatentCache;

/** Quantizes kv / sqrt(mean(kv^2) + eps) * weight straight from FP32, into each token's slot.
 *
 * kv is [..., D] and `slots` is [...]. A negative slot writes nothing. `rope`, [..., 64], is
 * optional. So is `weight`, without which kv is taken as already normalized. */
SpotweldStatus spotweld_latent_write(const SpotweldTensor* kv, const SpotweldTensor* rope,
                                     const SpotweldTensor* weight, const SpotweldLatentCache* cache,
                                     const SpotweldTensor* slots, float eps, SpotweldStream stream);

/** Decodes the entries at `slots`, whose latents are `width` wide. `out` is [..., width], or
 * [..., width + 64] to have the RoPE values too. A negative slot gives zeros. */
SpotweldStatus spotweld_latent_gather(const SpotweldLatentCache* cache, const SpotweldTensor* slots,
                                      int64_t width, const SpotweldTensor* out,
                                      SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
