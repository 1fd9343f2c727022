/* Sampling of tokens from logits, in one launch and with no scratch. sampling.hpp defines the
 * filters and the random numbers.
 *
 * `logits` is [..., vocabulary], as float32, float16 or bfloat16, and the ids are int64 [...]. A
 * row is invalid if it has a NaN, is all -inf, or has an out-of-range option in a tensor. It gets
 * id 0, and is an error except in spotweld_sample_with_info (see spotweld_check). */
#ifndef SPOTWELD_C_SAMPLING_H
#define SPOTWELD_C_SAMPLING_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

enum { SPOTWELD_MAX_VOCABULARY = 1 << 24 };

/** A real option: one number for all rows, or a tensor that has rank 0 or an element for each row.
 * The tensor is float32, float16 or bfloat16. A temperature or top_p of 0 is a valid value, so
 * `given` tells it apart from the default. */
typedef struct SpotweldReal {
  int32_t given; /**< If 0, the option has its default, and the other members must be 0 too. */
  double number;
  const SpotweldTensor* tensor; /**< If not null, it is used instead of `number`. */
} SpotweldReal;

/** An integer option, with the rules of SpotweldReal. Its tensor is int32 or int64. */
typedef struct SpotweldInteger {
  int32_t given;
  int64_t number;
  const SpotweldTensor* tensor;
} SpotweldInteger;

/* Initializers for a SpotweldReal or a SpotweldInteger, used as in:
 *
 *   SpotweldSamplingOptions options = {.temperature = SPOTWELD_PER_ROW(&temperatures),
 *                                      .top_k = SPOTWELD_NUMBER(50)}; */
/* clang-format off */
#define SPOTWELD_NUMBER(number)  {1, (number), NULL}
#define SPOTWELD_PER_ROW(tensor) {1, 0, (tensor)}
/* clang-format on */

/** The options apply in this order, and the defaults leave the distribution unchanged. */
typedef struct SpotweldSamplingOptions {
  SpotweldReal temperature; /**< By default 1. Below 1e-5, the row is greedy. */
  SpotweldInteger top_k;    /**< By default 0, which keeps all tokens. */
  SpotweldReal top_p;       /**< From 0 to 1, and by default 1. */
  SpotweldReal min_p;       /**< From 0 to 1, and by default 0. */
} SpotweldSamplingOptions;

/** The state of the random generator. Both members are 0 by default. The same key draws the same
 * token from the same row, so advance `offset` by 1 after each call. In a CUDA graph, the seed or
 * the offset must be a tensor. */
typedef struct SpotweldRandomKey {
  SpotweldInteger seed;
  SpotweldInteger offset;
} SpotweldRandomKey;

/** Draws a token from each row of `logits`, and writes its id to `out`. `options` is optional. */
SpotweldStatus spotweld_sample(const SpotweldTensor* logits, const SpotweldSamplingOptions* options,
                               const SpotweldRandomKey* key, const SpotweldTensor* out,
                               SpotweldStream stream);

/** Draws as spotweld_sample does. `logprob` is float32, and gets each token's log-probability
 * before the temperature and the filters. `valid` is bool, and is false for an invalid row, whose
 * `logprob` is NaN. Both have the shape of `ids`. */
SpotweldStatus spotweld_sample_with_info(const SpotweldTensor* logits,
                                         const SpotweldSamplingOptions* options,
                                         const SpotweldRandomKey* key, const SpotweldTensor* ids,
                                         const SpotweldTensor* logprob, const SpotweldTensor* valid,
                                         SpotweldStream stream);

/** Runs spotweld_sample with only top-k and an optional temperature. */
SpotweldStatus spotweld_top_k_sampling(const SpotweldTensor* logits, const SpotweldInteger* k,
                                       const SpotweldReal* temperature,
                                       const SpotweldRandomKey* key, const SpotweldTensor* out,
                                       SpotweldStream stream);
/** Runs spotweld_sample with only top-p and an optional temperature. */
SpotweldStatus spotweld_top_p_sampling(const SpotweldTensor* logits, const SpotweldReal* p,
                                       const SpotweldReal* temperature,
                                       const SpotweldRandomKey* key, const SpotweldTensor* out,
                                       SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
