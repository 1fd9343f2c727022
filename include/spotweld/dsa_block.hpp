// A whole block of sparse latent attention (DSA), and the operators that it is made of.
// docs/dsa_block.md gives the formulas.
#pragma once

#include <cstdint>
#include <optional>

#include "spotweld/api.hpp"
#include "spotweld/dsa.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld::dsa {

/// Where each of a call's T tokens is. The tensors are int32 or int64.
///
/// A token is lost if its sequence or position is outside the table, or if it needs a page that is
/// outside the cache. That throws: on a GPU, from check() or a later call. Entries of the table
/// that no token needs may be anything.
struct Tokens {
  /// [sequences, pages]. Position i is entry i % page_size of page block_table[s][i / page_size].
  TensorView block_table;
  /// [T]. A negative one is padding, which writes nothing and gives zeros.
  TensorView positions;
  /// [T]. Without it, token t is of sequence t.
  std::optional<TensorView> seq_ids = {};
};

/// What the indexer keeps, as float32, float16 or bfloat16. D is the width of its heads.
struct IndexCache {
  /// [pages, page_size, 2 D]: each token's normalized key, and then its gate.
  TensorView keys;
  /// [pages, page_size / pool size, D]: the key of each complete pool of neighbouring tokens.
  TensorView pools;
};

/// Each tensor is float32, or has the dtype of the keys that come in.
struct KeyWeights {
  TensorView norm_weight, norm_bias;  ///< [D]
  TensorView ape;                     ///< [pool size, D], added to the gates. At most 64 rows.
  float eps = 1e-6F;
};

/// Stores the LayerNorm of each `key`, [T, D], and its `gate`. The last token of a pool also stores
/// the pool's key: in each channel, the sum of its keys weighted by softmax(gate + ape).
///
/// The pool's other tokens are in this call, or were written before it.
SPOTWELD_API void index_write(const TensorView& key, const TensorView& gate,
                              const KeyWeights& weights, const IndexCache& cache,
                              const Tokens& tokens, Stream stream = nullptr);

/// out[t, p] = scale * sum over heads j of weights[t, j] * relu(q[t, j] . pool p), in FP32.
///
/// `q` is [T, heads, D] in the dtype of `pools`, and `weights` is [T, heads] in that or float32.
/// `out` is float32, with a column for each pool that a row of the table has room for. It is -inf
/// past the (position + 1) / pool_size pools that a token sees.
SPOTWELD_API void index_scores(const TensorView& q, const TensorView& weights,
                               const TensorView& pools, std::int64_t pool_size,
                               const Tokens& tokens, float scale, const TensorView& out,
                               Stream stream = nullptr);

struct Selection {
  std::int64_t top_k = 2048;  ///< Tokens, in whole pools.
  std::int64_t pool_size = 4;
  bool tail = true;  ///< The tokens after the last complete pool are selected too.

  /// The most that a token selects.
  constexpr std::int64_t width() const { return top_k + (tail ? pool_size - 1 : 0); }
};

/// Lists the positions in each token's best pools in rising order, then its tail, and then -1.
///
/// Of equal scores the earlier pool wins, and NaN counts as infinity. `scores` is float32 [T, P],
/// and `out` is int32 [T, selection.width()]. A position with more than P pools before it throws,
/// as a lost token does.
SPOTWELD_API void select_tokens(const TensorView& scores, const TensorView& positions,
                                const Selection& selection, const TensorView& out,
                                Stream stream = nullptr);

/// The scratch that sparse_attention needs for these operands, or for fewer of their tokens. Only
/// their shapes, dtypes and device count.
SPOTWELD_API std::int64_t sparse_attention_scratch_bytes(const TensorView& q,
                                                         const TensorView& indices);

/// out[t, h] = the sum of the latents c at positions indices[t], weighted by softmax(scale q . c).
///
/// `q` is [T, heads, D] with D at most 1024, as float32, float16 or bfloat16. `out` is like it, and
/// may be it. The cache has pages. `indices` is [T, K], as int32 or int64. One that is negative or
/// after the token is skipped, and a token with none left gets zeros. In a call with up to 16
/// tokens, each gets the bits that it gets alone.
///
/// `scratch` is a contiguous vector of kUInt8 that starts on a multiple of 16 bytes.
SPOTWELD_API void sparse_attention(const TensorView& q, const LatentCache& cache,
                                   const TensorView& indices, const Tokens& tokens, float scale,
                                   const TensorView& out, const TensorView& scratch,
                                   Stream stream = nullptr);

/// out[t, h] = weight[h] @ x[t, h], in one launch on a GPU, with the promises of linear().
///
/// `x` is [T, heads, K] and `weight` [heads, N, K]. `out` is [T, heads, N], in their dtype or
/// float32.
SPOTWELD_API void head_linear(const TensorView& x, const TensorView& weight, const TensorView& out,
                              Stream stream = nullptr);

/// The matrices share one dtype, which is the layer's, and the rest is float32. R is the rank of
/// the queries, C the width of the latents, D that of the indexer's heads, and I their number.
struct LayerWeights {
  /// [R + C + 2 D + I, hidden]: the projections to the query's latent, the cached latent, the
  /// indexer's key, its gate, and its heads' weights.
  TensorView in_proj;
  TensorView q_norm;   ///< [R]
  TensorView kv_norm;  ///< [C]
  KeyWeights key;
  /// [heads * query width + I * D, R]: to the heads' queries, and then the indexer's.
  TensorView q_proj;
  TensorView key_up;    ///< [heads, C, query width]: each head's key weight, transposed.
  TensorView value_up;  ///< [heads, value width, C]
  TensorView out_proj;  ///< [hidden, heads * value width]
  float eps = 1e-5F;    ///< Of the two RMSNorms.
  std::int64_t top_k = 2048;
  bool selects_tail = true;
};

/// The three have the same pages, and the index has the layer's dtype.
struct LayerCache {
  LatentCache latents;
  IndexCache index;
};

/// The attention block of GLM-5.3-Flash. It refers to its weights, and has no other state.
class SPOTWELD_API Layer {
 public:
  /// A call takes its tokens at most this many at a time, which bounds its scratch.
  static constexpr std::int64_t kChunkTokens = 1024;

  /// Throws std::invalid_argument if the weights do not fit together.
  explicit Layer(const LayerWeights& weights);

  /// For any call of up to `tokens`, whose table has room for up to `positions` in a sequence.
  std::int64_t scratch_bytes(std::int64_t tokens, std::int64_t positions) const;

  /// Writes the tokens of `x`, [T, hidden], to the cache, and attends from each to its sequence.
  ///
  /// Every earlier position of a token's sequence was written before the call, or comes before the
  /// token in it. Later ones are never read, so a position may be written again. In a call with up
  /// to 16 tokens, each gets the bits that it gets alone.
  ///
  /// `out` has the shape of `x`, in its dtype or float32, and may be `x`. `scratch` is as for
  /// sparse_attention.
  void operator()(const TensorView& x, const LayerCache& cache, const Tokens& tokens,
                  const TensorView& out, const TensorView& scratch, Stream stream = nullptr) const;

 private:
  LayerWeights weights_;
};

}  // namespace spotweld::dsa
