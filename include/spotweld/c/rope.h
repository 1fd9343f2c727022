/* Rotary position embedding. rope.hpp has the full contracts.
 *
 * q and k are [B, S, heads, D] or [T, heads, D], and may differ in their head counts and strides.
 * Each output is like its input, and may be that input. */
#ifndef SPOTWELD_C_ROPE_H
#define SPOTWELD_C_ROPE_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

enum { SPOTWELD_ROPE_LINEAR = 0, SPOTWELD_ROPE_LLAMA3 = 1, SPOTWELD_ROPE_YARN = 2 };

/** A member that is 0 has the default beside it. Those of another kind are not read. */
typedef struct SpotweldRopeScaling {
  int32_t kind;            /**< SPOTWELD_ROPE_*. */
  int32_t no_truncate;     /**< YaRN: if not 0, the ramp's ends are not rounded to whole pairs. */
  double factor;           /**< 1, or 8 for Llama 3. */
  double original_context; /**< Llama 3: 8192. YaRN has no default. */
  double low_freq_factor;  /**< Llama 3: 1. */
  double high_freq_factor; /**< Llama 3: 4. */
  double beta_slow;        /**< YaRN: 1. */
  double beta_fast;        /**< YaRN: 32. */
  double attention_factor; /**< YaRN: 1 + ln(factor) / 10, or 1 if that is less. */
} SpotweldRopeScaling;

/** Fills float32 `cos` and `sin`, both [S, R / 2]. Pair i at position s has the angle
 * s * base^(-2 i / R), before the optional scaling. */
SpotweldStatus spotweld_precompute_rope_embeddings(double base, const SpotweldRopeScaling* scaling,
                                                   const SpotweldTensor* cos,
                                                   const SpotweldTensor* sin,
                                                   SpotweldStream stream);

/** Turns each pair (a, b) of a head's first R columns into (a cos - b sin, b cos + a sin). */
typedef struct SpotweldRotation {
  const SpotweldTensor* cos; /**< [rows, R / 2] or [B, rows, R / 2]. */
  const SpotweldTensor* sin;
  /** Optional: each token's row of the tables, as int32 or int64. By default token s has row s. */
  const SpotweldTensor* position_ids;
  int32_t interleaved; /**< If not 0, pair i is columns (2 i, 2 i + 1) and not (i, i + R / 2). */
} SpotweldRotation;

SpotweldStatus spotweld_apply_rotary_pos_emb(const SpotweldTensor* q, const SpotweldTensor* k,
                                             const SpotweldRotation* rotation,
                                             const SpotweldTensor* q_out,
                                             const SpotweldTensor* k_out, SpotweldStream stream);

/** RMSNorm and then the rotation, with one rounding. Weights of [D] normalize each head by itself,
 * and weights of [heads * D] all of a token's heads together. */
SpotweldStatus spotweld_qk_norm_rope(const SpotweldTensor* q, const SpotweldTensor* k,
                                     const SpotweldTensor* q_weight, const SpotweldTensor* k_weight,
                                     float eps, float weight_offset,
                                     const SpotweldRotation* rotation, const SpotweldTensor* q_out,
                                     const SpotweldTensor* k_out, SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
