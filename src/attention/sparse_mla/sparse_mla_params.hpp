// Sparse MLA, the operator sparse_attention: the parameters that it passes to its back ends.
//
// In multi-head latent attention (MLA), all heads share one cached vector for each token, the
// latent (see kv_cache/latent_layout.hpp). Once the key and value projections are absorbed into Q
// and the output, the latent is both K and V. "Sparse" means that each query token attends only to
// the top-k positions listed in its row of `indices`. So for one token, with a row of Q for each
// head:
//
//   K = V = latents[indices[token]]       [top_k, head dim]
//   S = scale * Q K^T                     [heads, top_k]
//   O = softmax(S) V                      [heads, head dim]
//
// The heads of one token thus take the place of FlashAttention's block of query rows.
#pragma once

#include <cstdint>

#include "gpu/runtime/queue.hpp"
#include "gpu/weight_prefetch.hpp"
#include "kv_cache/latent_layout.hpp"
#include "kv_cache/page_table.hpp"
#include "simd/isa.hpp"

namespace spotweld::dsa {

inline constexpr int kMaxLatentWidth = 1024;

/// Split-KV: how the tensor-core kernels cut a token's keys into splits that run in parallel.
struct KvSplits {
  static constexpr int kTileKeys = 128;
  static constexpr int kMaxKeys = 17 * kTileKeys;  ///< The most for one CTA: 2048 and a tail.

  int keys_each = 0;  ///< A multiple of kTileKeys, or 0 if the tensor cores are not used.
  std::int64_t count = 1;

  /// Chooses the splits. Calls of 1 to 16 tokens all get the same ones, so that a token's bits do
  /// not depend on the others in such a call.
  static KvSplits of(std::int64_t tokens, std::int64_t heads, std::int64_t top_k);
};

/// One of a token's top-k keys, looked up in the page table.
struct Key {
  Row entry;  ///< Absent if the key is masked or out of range.
  /// The key's additive mask: 0, -inf if it is masked, or NaN if its page is outside the cache.
  float bias;
};

struct SparseMlaParams {
  PageTable page_table;
  Rows q, out;  ///< Indexed by {head, token}.
  Matrix indices;
  PagedRows entries;
  PagedCache cache;
  std::int64_t heads = 0, top_k = 0;
  float scale = 1;
  KvSplits splits;
  gpu::WeightPrefetch weight_prefetch;
  /// Scratch for a call with several splits. `partial_out` is each split's normalized output, as
  /// float16 [T, heads, splits, D]. `partial_stats` is its LSE in two floats: the row max, in log2
  /// units, and the row sum.
  void *partial_out = nullptr, *partial_stats = nullptr;

  /// True if the token is outside the page table, or its own page is outside the cache. That page
  /// counts even if no selected key is in it, because the token could not be written there.
  SPOTWELD_INLINE bool out_of_range(const Token& token) const {
    return token.out_of_range || (token.length > 0 && !entries.find(token, token.length - 1));
  }

  /// Looks up the key that `indices[t][index]` names.
  SPOTWELD_INLINE Key key(std::int64_t t, const Token& token, std::int64_t index) const {
    return key_at(token, indices[t].index_at(index));
  }

  /// Looks up the key at a position. Negative positions and those after the token are masked.
  SPOTWELD_INLINE Key key_at(const Token& token, std::int64_t position) const {
    if (position < 0 || position >= token.length) return {{}, -kInfinity};
    const Row entry = entries.find(token, static_cast<std::uint32_t>(position));
    return {entry, entry ? 0 : from_bits(kNanBits)};
  }
};

template <simd::Isa>
void sparse_mla_cpu(const SparseMlaParams& p);

/// True if the tensor-core kernels support this query dtype and head dim.
constexpr bool suits_tensor_cores(DType dtype, std::int64_t width) {
  return dtype != DType::kFloat32 && width <= 512 && width % 16 == 0;
}

/// The tensor-core kernels also need 16-byte aligned rows, and a cache without per-tile scales. If
/// there are several splits, merge_splits() must follow them.
void sparse_mla_sm80(const SparseMlaParams& p, const gpu::Queue& queue);
void sparse_mla_sm90(const SparseMlaParams& p, const gpu::Queue& queue);
void merge_splits(const SparseMlaParams& p, const gpu::Queue& queue);

/// The fallback, which takes any call.
void sparse_mla_simt(const SparseMlaParams& p, const gpu::Queue& queue);

}  // namespace spotweld::dsa
