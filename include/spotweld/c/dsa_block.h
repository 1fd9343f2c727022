/* A whole block of sparse latent attention (DSA), and the operators that it is made of.
 * dsa_block.hpp has the full contracts.
 *
 * `scratch` is a contiguous vector of uint8 that starts on a multiple of 16 bytes, and has at least
 * the bytes that the operator's query gives. */
#ifndef SPOTWELD_C_DSA_BLOCK_H
#define SPOTWELD_C_DSA_BLOCK_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"
#include "dsa.h"

SPOTWELD_BEGIN_C_API

/** Where each of a call's T tokens is, as int32 or int64. One that is outside the table, or needs a
 * page that is outside the cache, is an error. On a GPU see spotweld_check. */
typedef struct SpotweldTokens {
  SpotweldTensor block_table;    /**< [sequences, pages]. */
  SpotweldTensor positions;      /**< [T]. A negative one is padding. */
  const SpotweldTensor* seq_ids; /**< Optional: [T]. Without it, token t is of sequence t. */
} SpotweldTokens;

/** What the indexer keeps. D is the width of its heads. */
typedef struct SpotweldIndexCache {
  SpotweldTensor keys;  /**< [pages, page_size, 2 D]. */
  SpotweldTensor pools; /**< [pages, page_size / pool size, D]. */
} SpotweldIndexCache;

typedef struct SpotweldKeyWeights {
  SpotweldTensor norm_weight; /**< [D]. */
  SpotweldTensor norm_bias;   /**< [D]. */
  SpotweldTensor ape;         /**< [pool size, D], added to the gates. */
  float eps;                  /**< 0 stands for 1e-6. */
} SpotweldKeyWeights;

/** Stores the LayerNorm of each `key`, [T, D], and its `gate`. The last token of a pool also stores
 * the pool's key. */
SpotweldStatus spotweld_index_write(const SpotweldTensor* key, const SpotweldTensor* gate,
                                    const SpotweldKeyWeights* weights,
                                    const SpotweldIndexCache* cache, const SpotweldTokens* tokens,
                                    SpotweldStream stream);

/** out[t, p] = scale * sum over heads j of weights[t, j] * relu(q[t, j] . pool p).
 *
 * `out` is float32, with a column for each pool that a row of the table has room for. */
SpotweldStatus spotweld_index_scores(const SpotweldTensor* q, const SpotweldTensor* weights,
                                     const SpotweldTensor* pools, int64_t pool_size,
                                     const SpotweldTokens* tokens, float scale,
                                     const SpotweldTensor* out, SpotweldStream stream);

/** Leaves out the tokens after the last complete pool. */
enum { SPOTWELD_SELECTION_NO_TAIL = 1 };

typedef struct SpotweldSelection {
  int64_t top_k;     /**< Tokens, in whole pools. 0 stands for 2048. */
  int64_t pool_size; /**< 0 stands for 4. */
  uint32_t flags;    /**< SPOTWELD_SELECTION_* bits. */
} SpotweldSelection;

/** Lists the positions in each token's best pools in rising order, then its tail, and then -1.
 *
 * `selection` is optional. `out` is int32 [T, top_k + pool_size - 1], or [T, top_k] with no tail.
 */
SpotweldStatus spotweld_select_tokens(const SpotweldTensor* scores, const SpotweldTensor* positions,
                                      const SpotweldSelection* selection, const SpotweldTensor* out,
                                      SpotweldStream stream);

/** The tensors need no memory yet. */
SpotweldStatus spotweld_sparse_attention_scratch_bytes(const SpotweldTensor* q,
                                                       const SpotweldTensor* indices,
                                                       size_t* bytes);

/** out[t, h] = the sum of the latents c at positions indices[t], weighted by softmax(scale q . c).
 *
 * `q` is [T, heads, D], and `out` is like it, or is it. `indices` is [T, K]. */
SpotweldStatus spotweld_sparse_attention(const SpotweldTensor* q, const SpotweldLatentCache* cache,
                                         const SpotweldTensor* indices,
                                         const SpotweldTokens* tokens, float scale,
                                         const SpotweldTensor* out, const SpotweldTensor* scratch,
                                         SpotweldStream stream);

/** out[t, h] = weight[h] @ x[t, h], for x of [T, heads, K] and a weight of [heads, N, K]. */
SpotweldStatus spotweld_head_linear(const SpotweldTensor* x, const SpotweldTensor* weight,
                                    const SpotweldTensor* out, SpotweldStream stream);

/** The matrices share one dtype, which is the layer's, and the rest is float32. R is the rank of
 * the queries, C the width of the latents, D that of the indexer's heads, and I their number. */
typedef struct SpotweldDsaWeights {
  SpotweldTensor in_proj; /**< [R + C + 2 D + I, hidden]. */
  SpotweldTensor q_norm;  /**< [R]. */
  SpotweldTensor kv_norm; /**< [C]. */
  SpotweldKeyWeights key;
  SpotweldTensor q_proj;    /**< [heads * query width + I * D, R]. */
  SpotweldTensor key_up;    /**< [heads, C, query width]. */
  SpotweldTensor value_up;  /**< [heads, value width, C]. */
  SpotweldTensor out_proj;  /**< [hidden, heads * value width]. */
  int64_t top_k;            /**< 0 stands for 2048. */
  uint32_t selection_flags; /**< SPOTWELD_SELECTION_* bits. */
  float eps;                /**< Of the two RMSNorms. 0 stands for 1e-5. */
} SpotweldDsaWeights;

/** All have the same pages, and the index has the layer's dtype. */
typedef struct SpotweldDsaCache {
  SpotweldLatentCache latents;
  SpotweldIndexCache index;
} SpotweldDsaCache;

/** For a call of `tokens` tokens, whose table has room for `positions` in each sequence. */
SpotweldStatus spotweld_dsa_layer_scratch_bytes(const SpotweldDsaWeights* weights, int64_t tokens,
                                                int64_t positions, size_t* bytes);

/** The attention block of GLM-5.3-Flash: writes the tokens of `x`, [T, hidden], to the cache, and
 * attends from each to its sequence. `out` has the shape of `x`, and may be `x`. */
SpotweldStatus spotweld_dsa_layer(const SpotweldDsaWeights* weights, const SpotweldTensor* x,
                                  const SpotweldDsaCache* cache, const SpotweldTokens* tokens,
                                  const SpotweldTensor* out, const SpotweldTensor* scratch,
                                  SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
