/* Sampling of tokens from logits, with no scratch. sampling.hpp defines the filters, the
 * adjustments and the random numbers.
 *
 * `logits` is [..., vocabulary], as float32, float16 or bfloat16, and the ids are int64 [...]. A
 * row is invalid if it has a NaN, is all -inf, or has an out-of-range option in a tensor. It gets
 * id 0, and is an error except where `valid` reports it (see spotweld_check). */
#ifndef SPOTWELD_C_SAMPLING_H
#define SPOTWELD_C_SAMPLING_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

enum {
  SPOTWELD_MAX_VOCABULARY = 1 << 24,
  SPOTWELD_MAX_TOP_LOGPROBS = 64,
  SPOTWELD_MAX_DRAFTS = 1024
};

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

/** Changes to single tokens' logits, which apply before the options. Each tensor may be null, and
 * its leading dimensions broadcast to those of the logits. A mask is int32 [..., ceil(vocabulary /
 * 32)], and holds token t if bit t % 32 of word t / 32 is set. */
typedef struct SpotweldLogitAdjustments {
  const SpotweldTensor* token_mask;   /**< The mask of the tokens that may be drawn. */
  const SpotweldTensor* logit_bias;   /**< [..., vocabulary], added to the logits. */
  const SpotweldTensor* token_counts; /**< int32 [..., vocabulary], of the output so far. */
  const SpotweldTensor* prompt_mask;  /**< The mask of the prompt's tokens. */
  SpotweldReal repetition_penalty; /**< By default 1. It needs `token_counts` or `prompt_mask`. */
  SpotweldReal frequency_penalty;  /**< By default 0. It needs `token_counts`. */
  SpotweldReal presence_penalty;   /**< By default 0. It needs `token_counts`. */
} SpotweldLogitAdjustments;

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

/** Adjusts the logits and draws from them, in one launch. Here and below, `adjustments` and
 * `options` are optional. */
SpotweldStatus spotweld_sample_adjusted(const SpotweldTensor* logits,
                                        const SpotweldLogitAdjustments* adjustments,
                                        const SpotweldSamplingOptions* options,
                                        const SpotweldRandomKey* key, const SpotweldTensor* out,
                                        SpotweldStream stream);

/** Adjusts the logits and draws as spotweld_sample_with_info does. Only `token_mask` changes a
 * log-probability. `top_ids` (int64) and `top_logprobs` (float32) are both null, or both [..., n],
 * and get each row's n likeliest tokens. */
SpotweldStatus spotweld_sample_adjusted_with_info(
    const SpotweldTensor* logits, const SpotweldLogitAdjustments* adjustments,
    const SpotweldSamplingOptions* options, const SpotweldRandomKey* key, const SpotweldTensor* ids,
    const SpotweldTensor* logprob, const SpotweldTensor* valid, const SpotweldTensor* top_ids,
    const SpotweldTensor* top_logprobs, SpotweldStream stream);

/** Writes the probability with which each token would be drawn. `out` has the shape of `logits`,
 * and is float32, float16 or bfloat16. */
SpotweldStatus spotweld_sampling_distribution(const SpotweldTensor* logits,
                                              const SpotweldLogitAdjustments* adjustments,
                                              const SpotweldSamplingOptions* options,
                                              const SpotweldTensor* out, SpotweldStream stream);

/** Writes the logits whose softmax is that distribution, with -inf for each dropped token. */
SpotweldStatus spotweld_process_logits(const SpotweldTensor* logits,
                                       const SpotweldLogitAdjustments* adjustments,
                                       const SpotweldSamplingOptions* options,
                                       const SpotweldTensor* out, SpotweldStream stream);

/** Speculative sampling. `logits` is [batch, n + 1, vocabulary], `draft_ids` is [batch, n], and the
 * optional `draft_probs` is [batch, n, vocabulary]. `ids` is int64 [batch, n + 1], and gets the
 * drafts that were kept, one new token, and then -1s. `accepted` is int64 [batch], and gets the
 * number of drafts kept. */
SpotweldStatus spotweld_verify_draft(const SpotweldTensor* logits, const SpotweldTensor* draft_ids,
                                     const SpotweldTensor* draft_probs,
                                     const SpotweldLogitAdjustments* adjustments,
                                     const SpotweldSamplingOptions* options,
                                     const SpotweldRandomKey* key, const SpotweldTensor* ids,
                                     const SpotweldTensor* accepted, SpotweldStream stream);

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
