// A whole attention block of DeepSeek sparse attention (DSA), as in GLM-5.3-Flash, and the
// operators that it is made of.
//
// In DSA, each token attends to only about top_k earlier tokens, whose latents are in a paged FP8
// cache (see dsa.hpp). A small second attention, the indexer, chooses them. It scores pools, which
// are groups of consecutive tokens that share one index key. A token selects its best pools, and
// also its tail: the tokens after the last complete pool, which have no score yet.
//
// The comment on Layer shows how the operators fit together.
#pragma once

#include <cstdint>
#include <optional>

#include "spotweld/api.hpp"
#include "spotweld/dsa.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld::dsa {

/// The place of each of a call's T tokens in the paged caches. The tensors are int32 or int64.
///
/// It is an error if a token's sequence or position is outside the page table, or if it needs a
/// page that is outside the cache. On a GPU that error is deferred (see check.hpp).
struct Tokens {
  /// The page table, [sequences, pages]. Position i of sequence s is entry `i % page_size` of page
  /// `block_table[s][i / page_size]`. Page ids that no token needs may have any value.
  TensorView block_table;
  /// Each token's position in its sequence, [T]. A token with a negative position is padding: it
  /// writes nothing to a cache, and its attention output is zeros.
  TensorView positions;
  /// Each token's row of the page table, [T]. If this is absent, token t belongs to sequence t.
  std::optional<TensorView> seq_ids = {};
};

/// The indexer's cache. Both tensors have the same dtype, which is float32, float16 or bfloat16. D
/// is the indexer's head dim, and page_size must be a multiple of the pool size.
struct IndexCache {
  /// [pages, page_size, 2 D]: each token's normalized key, followed by its gate. They are kept
  /// after the pool is complete, so that a sequence can be cut back or forked at any position.
  TensorView keys;
  /// [pages, page_size / pool size, D]: the key of each complete pool.
  TensorView pools;
};

/// The weights of index_write(). Each tensor is float32, or has the dtype of the input keys.
/// `ape` is a learned embedding of a token's position within its pool, which is added to its gate.
struct KeyWeights {
  TensorView norm_weight, norm_bias;  ///< [D], for the LayerNorm of the keys.
  TensorView ape;                     ///< [pool size, D], with a pool size of at most 64.
  float eps = 1e-6F;
};

/// Stores each token's LayerNorm(key) and gate in the index cache. `key` and `gate` are both
/// [T, D], in the same dtype: float32, float16 or bfloat16.
///
/// A token that completes a pool also stores the pool's key. In each channel, that is the sum of
/// the members' normalized keys, weighted by softmax(gate + ape) over the members. The pool's other
/// tokens must be in this call, or have been written by an earlier one.
SPOTWELD_API void index_write(const TensorView& key, const TensorView& gate,
                              const KeyWeights& weights, const IndexCache& cache,
                              const Tokens& tokens, Stream stream = nullptr);

/// Scores each token's pools, in FP32:
///
///   out[t, p] = scale * sum over heads j of weights[t, j] * relu(q[t, j] . key of pool p)
///
/// `pools` is IndexCache::pools, and `q` is [T, heads, D] in its dtype. `weights` is [T, heads], in
/// that dtype or float32. `out` is float32, with a row for each token and a column for each pool
/// that a row of the page table can address. A token sees the first (position + 1) / pool_size
/// pools, and its other columns are set to -inf.
///
/// The fast GPU kernel needs a 16-bit dtype, 16-byte aligned rows, and a D that is a multiple of 8
/// and at most 128.
SPOTWELD_API void index_scores(const TensorView& q, const TensorView& weights,
                               const TensorView& pools, std::int64_t pool_size,
                               const Tokens& tokens, float scale, const TensorView& out,
                               Stream stream = nullptr);

/// What select_tokens() selects.
struct Selection {
  std::int64_t top_k = 2048;   ///< The number of tokens, a multiple of pool_size.
  std::int64_t pool_size = 4;  ///< From 1 to 64.
  bool tail = true;            ///< Whether the tail is selected too.

  /// Returns the largest number of positions that a token can select.
  constexpr std::int64_t width() const { return top_k + (tail ? pool_size - 1 : 0); }
};

/// Selects each token's top_k / pool_size best pools. Its row of `out` lists the positions in those
/// pools in ascending order, then those in its tail, and then -1 up to the end.
///
/// `scores` is float32 [T, P], `positions` is int32 or int64 [T], and `out` is int32
/// [T, selection.width()]. The selection is exact: the earlier pool wins a tie, and NaN counts as
/// infinity. A negative position selects nothing. A position that sees more than P pools is an
/// error, which is deferred on a GPU (see check.hpp).
SPOTWELD_API void select_tokens(const TensorView& scores, const TensorView& positions,
                                const Selection& selection, const TensorView& out,
                                Stream stream = nullptr);

/// Returns the bytes of scratch that sparse_attention() needs for these operands, or for any
/// smaller number of their tokens. Only their shapes, dtypes and device are read.
SPOTWELD_API std::int64_t sparse_attention_scratch_bytes(const TensorView& q,
                                                         const TensorView& indices);

/// Attends from each token to the cached latents at the positions in `indices[t]`. With c[i] the
/// decoded latent at position `indices[t, i]` of the token's sequence:
///
///   out[t, h] = sum over i of softmax(scale * q[t, h] . c)[i] * c[i]
///
/// `q` is [T, heads, D], as float32, float16 or bfloat16, with D at most 1024. `out` has the same
/// shape and dtype, and may be `q`. The cache must be [pages, page_size, entry bytes], and its RoPE
/// values are not used. `indices` is [T, K], as int32 or int64. An index that is negative or after
/// the token is skipped, a repeated one counts each time, and a token with none left gets zeros.
///
/// `scratch` is a contiguous, 16-byte aligned vector of kUInt8, with at least
/// sparse_attention_scratch_bytes() elements.
///
/// The same call always gives the same bits. In a call of up to 16 tokens, each token gets the same
/// bits as it would alone.
///
/// The fast GPU kernels need a 16-bit dtype, 16-byte aligned rows, a D that is a multiple of 16 and
/// at most 512, and a cache without per-tile scales. They round the queries, the softmax's
/// probabilities and any split-KV partial results to float16.
SPOTWELD_API void sparse_attention(const TensorView& q, const LatentCache& cache,
                                   const TensorView& indices, const Tokens& tokens, float scale,
                                   const TensorView& out, const TensorView& scratch,
                                   Stream stream = nullptr);

/// Computes out[t, h] = weight[h] @ x[t, h], which is linear() with a weight for each head. It is
/// one launch on a GPU, and gives the same guarantees about bits as linear().
///
/// `x` is [T, heads, K], as float32, float16 or bfloat16, with at most 65535 heads. `weight` is
/// [heads, N, K] in the same dtype. `out` is [T, heads, N], in that dtype or float32.
SPOTWELD_API void head_linear(const TensorView& x, const TensorView& weight, const TensorView& out,
                              Stream stream = nullptr);

/// The weights of a Layer. The five projections share one dtype, which is the layer's: float32,
/// float16 or bfloat16. The norms' weights and the tensors of `key` are float32.
///
/// R is the width of the query's latent, C that of the cached latent (at most 1024), D the
/// indexer's head dim, and I its number of heads. The names in parentheses are transformers' own.
struct LayerWeights {
  /// [R + C + 2 D + I, hidden]: the projections to the query's latent (q_a_proj), the cached latent
  /// (kv_a_proj_with_mqa), the index key (wk), its gate (index_kpool_compress_gate) and the weights
  /// of the indexer's heads (weights_proj), stacked in that order.
  TensorView in_proj;
  TensorView q_norm;   ///< [R] (q_a_layernorm)
  TensorView kv_norm;  ///< [C] (kv_a_layernorm)
  KeyWeights key;      ///< The indexer's (k_norm and index_kpool_compress_ape).
  /// [heads * query head dim + I * D, R]: the projections to the attention's queries (q_b_proj) and
  /// to the indexer's (wq_b), stacked in that order.
  TensorView q_proj;
  TensorView key_up;    ///< [heads, C, query head dim]: the key rows of kv_b_proj, transposed.
  TensorView value_up;  ///< [heads, value head dim, C]: the value rows of kv_b_proj.
  TensorView out_proj;  ///< [hidden, heads * value head dim] (o_proj)
  float eps = 1e-5F;    ///< For the two RMSNorms.
  std::int64_t top_k = 2048;
  bool selects_tail = true;
};

/// The caches of one Layer. Their three tensors share page ids and a page size, so copy or move a
/// page in all of them together. The index cache has the layer's dtype. Pages need no clearing
/// before use.
struct LayerCache {
  LatentCache latents;
  IndexCache index;
};

/// The attention block of GLM-5.3-Flash. For a token x, it computes:
///
///   r, c, k, g, w = in_proj @ x
///   latent_write(c), with kv_norm
///   index_write(k, g)
///   q, qi   = q_proj @ rmsnorm(r)
///   indices = select_tokens(index_scores(qi, w, scale = 1 / sqrt(I * D)))
///   u       = sparse_attention(head_linear(q, key_up), indices, scale = 1 / sqrt(query head dim))
///   out     = out_proj @ concatenated heads of head_linear(u, value_up)
///
/// The block has no RoPE, and adding the residual is left to the caller. The result of in_proj, the
/// norms and the scores are FP32, and the other intermediates are rounded to the layer's dtype.
/// Pools whose scores nearly tie can be ranked differently in another dtype, on another device, or
/// in a call of more than 16 tokens.
///
/// A Layer keeps views of the weights, which must outlive it, and has no other state.
class SPOTWELD_API Layer {
 public:
  /// A call processes at most this many tokens at a time, which bounds its scratch.
  static constexpr std::int64_t kChunkTokens = 1024;

  /// Throws std::invalid_argument if the weights' shapes, dtypes or devices do not fit together.
  explicit Layer(const LayerWeights& weights);

  /// Returns the bytes of scratch for any call of up to `tokens` tokens whose page table can
  /// address up to `positions` in each sequence. That is `block_table.shape[1] * page_size`.
  std::int64_t scratch_bytes(std::int64_t tokens, std::int64_t positions) const;

  /// Writes the tokens of `x` to the caches, and attends from each token to its sequence. A call
  /// may mix prompts, decode steps and draft tokens, and may interleave their sequences.
  ///
  /// `x` is [T, hidden] in the layer's dtype. `out` has the same shape, in that dtype or float32,
  /// and may be `x`. `scratch` is a contiguous, 16-byte aligned vector of kUInt8, with at least
  /// scratch_bytes() elements.
  ///
  /// Every earlier position of a token's sequence must have been written by an earlier call, or
  /// come before the token in this one. Later positions are never read, so to reject draft tokens,
  /// just continue from the first rejected position.
  ///
  /// In a call of up to 16 tokens, each token gets the same bits as it would alone. The launches
  /// depend only on shapes, so a CUDA graph can be replayed with new positions and page ids.
  void operator()(const TensorView& x, const LayerCache& cache, const Tokens& tokens,
                  const TensorView& out, const TensorView& scratch, Stream stream = nullptr) const;

 private:
  LayerWeights weights_;
};

}  // namespace spotweld::dsa
