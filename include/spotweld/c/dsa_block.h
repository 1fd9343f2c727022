/* A whole attention block of DeepSeek sparse attention (DSA), and the operators that it is made
 * of.
 *
 * In DSA, a small second attention, the indexer, chooses the earlier tokens that each token
 * attends to. It scores pools, which are groups of consecutive tokens. A token selects its best
 * pools, and its tail: the tokens after the last complete pool. dsa_block.hpp has the formulas,
 * the dtypes and the limits.
 *
 * `scratch` is a contiguous, 16-byte aligned vector of uint8, with at least as many bytes as the
 * operator's scratch query gives. */
#ifndef SPOTWELD_C_DSA_BLOCK_H
#define SPOTWELD_C_DSA_BLOCK_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"
#include "dsa.h"

SPOTWELD_BEGIN_C_API

/** The place of each of a call's T tokens in the paged caches, as int32 or int64. Position i of
 * sequence s is entry `i % page_size` of page `block_table[s][i / page_size]`. It is an error if a
 * token is outside the page table, or needs a page that is outside the cache (see
 * spotweld_check). */
typedef struct SpotweldTokens {
  SpotweldTensor block_table;    /**< The page table, [sequences, pages]. */
  SpotweldTensor positions;      /**< [T]. A token with a negative position is padding. */
  const SpotweldTensor* seq_ids; /**< Optional: [T]. By default, token t is in sequence t. */
} SpotweldTokens;

/** The indexer's cache. D is the indexer's head dim. */
typedef struct SpotweldIndexCache {
  SpotweldTensor keys;  /**< [pages, page_size, 2 D]: each token's normalized key and gate. */
  SpotweldTensor pools; /**< [pages, page_size / pool size, D]: each complete pool's key. */
} SpotweldIndexCache;

/** The weights of spotweld_index_write. */
typedef struct SpotweldKeyWeights {
  SpotweldTensor norm_weight; /**< [D], for the LayerNorm of the keys. */
  SpotweldTensor norm_bias;   /**< [D]. */
  SpotweldTensor ape;         /**< [pool size, D], added to the gates. */
  float eps;                  /**< 0 stands for 1e-6. */
} SpotweldKeyWeights;

/** Stores each token's LayerNorm(key) and gate in the index cache. `key` and `gate` are [T, D]. A
 * token that completes a pool also stores the pool's key, so the pool's other tokens must be in
 * this call or an earlier one. */
SpotweldStatus spotweld_index_write(const SpotweldTensor* key, const SpotweldTensor* gate,
                                    const SpotweldKeyWeights* weights,
                                    const SpotweldIndexCache* cache, const SpotweldTokens* tokens,
                                    SpotweldStream stream);

/** Computes out[t, p] = scale * sum over heads j of weights[t, j] * relu(q[t, j] . key of pool p).
 *
 * `q` is [T, heads, D] and `weights` is [T, heads]. `out` is float32, with a column for each pool
 * that a row of the page table can address. Pools that a token cannot see get -inf. */
SpotweldStatus spotweld_index_scores(const SpotweldTensor* q, const SpotweldTensor* weights,
                                     const SpotweldTensor* pools, int64_t pool_size,
                                     const SpotweldTokens* tokens, float scale,
                                     const SpotweldTensor* out, SpotweldStream stream);

/** A flag that leaves the tail out of the selection. */
enum { SPOTWELD_SELECTION_NO_TAIL = 1 };

typedef struct SpotweldSelection {
  int64_t top_k;     /**< The number of tokens, a multiple of pool_size. 0 stands for 2048. */
  int64_t pool_size; /**< From 1 to 64. 0 stands for 4. */
  uint32_t flags;    /**< Any of the SPOTWELD_SELECTION_ bits. */
} SpotweldSelection;

/** Selects each token's best pools. Its row of `out` lists the positions in those pools in
 * ascending order, then those in its tail, and then -1 up to the end.
 *
 * `scores` is float32 [T, pools], and `positions` is [T]. `selection` is optional. `out` is int32
 * [T, top_k + pool_size - 1], or [T, top_k] with no tail. */
SpotweldStatus spotweld_select_tokens(const SpotweldTensor* scores, const SpotweldTensor* positions,
                                      const SpotweldSelection* selection, const SpotweldTensor* out,
                                      SpotweldStream stream);

/** Sets `bytes` to the scratch that spotweld_sparse_attention needs for these operands, or for any
 * smaller number of their tokens. The tensors need no memory yet. */
SpotweldStatus spotweld_sparse_attention_scratch_bytes(const SpotweldTensor* q,
                                                       const SpotweldTensor* indices,
                                                       size_t* bytes);

/** Attends from each token to the cached latents c at the positions in indices[t]: out[t, h] is the
 * sum of those latents, weighted by `softmax(scale * q[t, h] . c)`.
 *
 * `q` is [T, heads, D]. `out` has the same shape and dtype, and may be `q`. `indices` is [T, K].
 * An index that is negative or after the token is skipped, and a token with none left gets
 * zeros. */
SpotweldStatus spotweld_sparse_attention(const SpotweldTensor* q, const SpotweldLatentCache* cache,
                                         const SpotweldTensor* indices,
                                         const SpotweldTokens* tokens, float scale,
                                         const SpotweldTensor* out, const SpotweldTensor* scratch,
                                         SpotweldStream stream);

/** Computes out[t, h] = weight[h] @ x[t, h]. x is [T, heads, K], `weight` is [heads, N, K] in the
 * same dtype, and `out` is [T, heads, N] in that dtype or float32. */
SpotweldStatus spotweld_head_linear(const SpotweldTensor* x, const SpotweldTensor* weight,
                                    const SpotweldTensor* out, SpotweldStream stream);

/** The weights of a DSA layer, which LayerWeights in dsa_block.hpp describes one by one. The five
 * projections share one dtype, which is the layer's, and the other tensors are float32. R is the
 * width of the query's latent, C that of the cached latent, D the indexer's head dim, and I its
 * number of heads. Options that are left at 0 are those of GLM-5.3-Flash. */
typedef struct SpotweldDsaWeights {
  SpotweldTensor in_proj; /**< [R + C + 2 D + I, hidden]. */
  SpotweldTensor q_norm;  /**< [R]. */
  SpotweldTensor kv_norm; /**< [C]. */
  SpotweldKeyWeights key;
  SpotweldTensor q_proj;    /**< [heads * query head dim + I * D, R]. */
  SpotweldTensor key_up;    /**< [heads, C, query head dim]. */
  SpotweldTensor value_up;  /**< [heads, value head dim, C]. */
  SpotweldTensor out_proj;  /**< [hidden, heads * value head dim]. */
  int64_t top_k;            /**< 0 stands for 2048. */
  uint32_t selection_flags; /**< Any of the SPOTWELD_SELECTION_ bits. */
  float eps;                /**< For the two RMSNorms. 0 stands for 1e-5. */
} SpotweldDsaWeights;

/** The caches of one layer. Their three tensors share page ids and a page size, and the index cache
 * has the layer's dtype. */
typedef struct SpotweldDsaCache {
  SpotweldLatentCache latents;
  SpotweldIndexCache index;
} SpotweldDsaCache;

/** Sets `bytes` to the scratch for any call of spotweld_dsa_layer with up to `tokens` tokens, whose
 * page table can address up to `positions` in each sequence. */
SpotweldStatus spotweld_dsa_layer_scratch_bytes(const SpotweldDsaWeights* weights, int64_t tokens,
                                                int64_t positions, size_t* bytes);

/** Runs the attention block of GLM-5.3-Flash: it writes the tokens of x to the caches, and attends
 * from each token to its sequence. It keeps no state, so there is no handle to create or free.
 *
 * x is [T, hidden] in the layer's dtype. `out` has the same shape, in that dtype or float32, and
 * may be x. Every earlier position of a token's sequence must have been written by an earlier
 * call, or come before the token in this one. */
SpotweldStatus spotweld_dsa_layer(const SpotweldDsaWeights* weights, const SpotweldTensor* x,
                                  const SpotweldDsaCache* cache, const SpotweldTokens* tokens,
                                  const SpotweldTensor* out, const SpotweldTensor* scratch,
                                  SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
