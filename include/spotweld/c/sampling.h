/* Drawing tokens from logits, in one launch and with no scratch. sampling.hpp has the full
 * contracts.
 *
 * `logits` is [..., vocabulary], and ids are [...], as int64. A row that has a NaN, is all -inf,
 * or has an option out of range in a tensor gets id 0. That is an error, except in
 * spotweld_sample_with_info. On a GPU see spotweld_check. */
#ifndef SPOTWELD_C_SAMPLING_H
#define SPOTWELD_C_SAMPLING_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

enum { SPOTWELD_MAX_VOCABULARY = 1 << 24 };

/** An option: a number for all rows, or a tensor of rank 0 or with an element for each row. A
 * temperature or top_p of 0 has a meaning of its own, so `given` tells that from the default. */
typedef struct SpotweldReal {
  int32_t given; /**< If it is 0, the option has its default, and the rest must be 0 too. */
  double number;
  const SpotweldTensor* tensor; /**< Takes the place of `number`, unless it is null. */
} SpotweldReal;

/** The same for integers. */
typedef struct SpotweldInteger {
  int32_t given;
  int64_t number;
  const SpotweldTensor* tensor;
} SpotweldInteger;

/* Initializers of either. */
/* clang-format off */
#define SPOTWELD_NUMBER(number)  {1, (number), NULL}
#define SPOTWELD_PER_ROW(tensor) {1, 0, (tensor)}
/* clang-format on */

/** Applied in this order. The defaults leave the distribution as it is. */
typedef struct SpotweldSamplingOptions {
  SpotweldReal temperature; /**< By default 1. Below 1e-5, the token is the first of the largest. */
  SpotweldInteger top_k;    /**< By default 0, which keeps all. */
  SpotweldReal top_p;       /**< By default 1. */
  SpotweldReal min_p;       /**< By default 0. */
} SpotweldSamplingOptions;

/** Both are 0 by default. The same key draws the same token from the same row, so advance `offset`
 * by 1 after each call. */
typedef struct SpotweldRandomKey {
  SpotweldInteger seed;
  SpotweldInteger offset;
} SpotweldRandomKey;

/** Draws a token from each row. `options` is optional. */
SpotweldStatus spotweld_sample(const SpotweldTensor* logits, const SpotweldSamplingOptions* options,
                               const SpotweldRandomKey* key, const SpotweldTensor* out,
                               SpotweldStream stream);

/** Also gives each token's log-probability with no temperature or filter, as float32, and a bool
 * that is false for the rows that got id 0 in place of a draw. */
SpotweldStatus spotweld_sample_with_info(const SpotweldTensor* logits,
                                         const SpotweldSamplingOptions* options,
                                         const SpotweldRandomKey* key, const SpotweldTensor* ids,
                                         const SpotweldTensor* logprob, const SpotweldTensor* valid,
                                         SpotweldStream stream);

/** spotweld_sample with one filter. `temperature` is optional. */
SpotweldStatus spotweld_top_k_sampling(const SpotweldTensor* logits, const SpotweldInteger* k,
                                       const SpotweldReal* temperature,
                                       const SpotweldRandomKey* key, const SpotweldTensor* out,
                                       SpotweldStream stream);
SpotweldStatus spotweld_top_p_sampling(const SpotweldTensor* logits, const SpotweldReal* p,
                                       const SpotweldReal* temperature,
                                       const SpotweldRandomKey* key, const SpotweldTensor* out,
                                       SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
