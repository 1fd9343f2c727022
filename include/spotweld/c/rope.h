/* Rotary position embedding (RoPE). rope.hpp describes the kinds of frequency scaling.
 *
 * q and k are both [B, S, heads, D] or both [T, heads, D], as float32, float16 or bfloat16. They
 * may differ only in their head counts and strides. Each output has the shape and dtype of its own
 * input, and may be that input. R is the number of a head's columns that are rotated, at most D. */
#ifndef SPOTWELD_C_ROPE_H
#define SPOTWELD_C_ROPE_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"
#include "kv_cache.h"

SPOTWELD_BEGIN_C_API

enum { SPOTWELD_ROPE_LINEAR = 0, SPOTWELD_ROPE_LLAMA3 = 1, SPOTWELD_ROPE_YARN = 2 };

/** The scaling of the frequencies. A member that is 0 has the default that is given beside it.
 * Members that belong to another kind of scaling are not read. */
typedef struct SpotweldRopeScaling {
  int32_t kind;            /**< One of the SPOTWELD_ROPE_ values. */
  int32_t no_truncate;     /**< YaRN: if not 0, the ramp's ends are not rounded to whole pairs. */
  double factor;           /**< 1, or 8 for Llama 3. */
  double original_context; /**< Llama 3: 8192. YaRN has no default. */
  double low_freq_factor;  /**< Llama 3: 1. */
  double high_freq_factor; /**< Llama 3: 4. */
  double beta_slow;        /**< YaRN: 1. */
  double beta_fast;        /**< YaRN: 32. */
  double attention_factor; /**< YaRN: max(1 + ln(factor) / 10, 1). */
} SpotweldRopeScaling;

/** Fills the tables `cos` and `sin`, which are both float32 [S, R / 2]. Before scaling, pair i at
 * position s has the angle s * base^(-2 i / R). `scaling` is optional. */
SpotweldStatus spotweld_precompute_rope_embeddings(double base, const SpotweldRopeScaling* scaling,
                                                   const SpotweldTensor* cos,
                                                   const SpotweldTensor* sin,
                                                   SpotweldStream stream);

/** A rotation that maps each pair (a, b) in a head's first R columns to
 * `(a cos - b sin, b cos + a sin)`. The tables are float32, or have the dtype of q. */
typedef struct SpotweldRotation {
  const SpotweldTensor* cos; /**< [rows, R / 2] or [B, rows, R / 2], where B may be 1. */
  const SpotweldTensor* sin;
  /** Optional: each token's row of the tables, as int32 or int64 of shape [S], [1, S] or [B, S]. By
   * default, token s uses row s. A row outside the tables is an error (see spotweld_check). */
  const SpotweldTensor* position_ids;
  int32_t interleaved; /**< If not 0, pair i is columns (2 i, 2 i + 1) and not (i, i + R / 2). */
} SpotweldRotation;

/** Rotates q and k in one launch. */
SpotweldStatus spotweld_apply_rotary_pos_emb(const SpotweldTensor* q, const SpotweldTensor* k,
                                             const SpotweldRotation* rotation,
                                             const SpotweldTensor* q_out,
                                             const SpotweldTensor* k_out, SpotweldStream stream);

/** Applies RMSNorm to q and k and then rotates them, in one launch and with one rounding. Weights
 * of [D] normalize each head separately, and weights of [heads * D] normalize all of a token's
 * heads together. The weights are float32, or have the dtype of q. */
SpotweldStatus spotweld_qk_norm_rope(const SpotweldTensor* q, const SpotweldTensor* k,
                                     const SpotweldTensor* q_weight, const SpotweldTensor* k_weight,
                                     float eps, float weight_offset,
                                     const SpotweldRotation* rotation, const SpotweldTensor* q_out,
                                     const SpotweldTensor* k_out, SpotweldStream stream);

/** Gives the bytes of spotweld_qk_norm_rope, followed by spotweld_write_kv_cache of `k_out` and
 * `v`. For a model without the norm, both weights are null. rope.hpp says when this is one launch.
 */
SpotweldStatus spotweld_qk_norm_rope_and_cache(
    const SpotweldTensor* q, const SpotweldTensor* k, const SpotweldTensor* v,
    const SpotweldTensor* q_weight, const SpotweldTensor* k_weight, float eps, float weight_offset,
    const SpotweldRotation* rotation, const SpotweldTensor* q_out, const SpotweldTensor* k_out,
    const SpotweldKvCache* cache, const SpotweldTensor* slots, SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
