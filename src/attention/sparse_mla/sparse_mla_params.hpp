// What sparse_attention's entry point hands to its back ends.
#pragma once

#include <cstdint>

#include "gpu/runtime/queue.hpp"
#include "gpu/weight_prefetch.hpp"
#include "kv_cache/latent_layout.hpp"
#include "kv_cache/page_table.hpp"
#include "simd/isa.hpp"

namespace spotweld::dsa {

inline constexpr int kMaxLatentWidth = 1024;

/// How the tensor-core kernels divide a token's keys among blocks.
struct KeySplit {
  static constexpr int kTileKeys = 128;
  static constexpr int kMaxKeys = 17 * kTileKeys;  ///< 2048 and a tail.

  int keys = 0;  ///< Of each part, in whole tiles.
  std::int64_t parts = 1;

  /// It is the same for 1 to 16 tokens, which is why their bits are.
  static KeySplit of(std::int64_t tokens, std::int64_t heads, std::int64_t keys);
};

/// One of the keys that a token lists.
struct Key {
  Row entry;
  /// Added to its score: 0, -inf if it is skipped, or NaN if its page is outside the cache.
  float bias;
};

struct AttentionParams {
  Paging tokens;
  Rows q, out;  ///< Along the heads, and then the tokens.
  Matrix indices;
  PagedRows entries;
  PagedCache cache;
  std::int64_t heads = 0, keys = 0;
  float scale = 1;
  KeySplit split;
  gpu::WeightPrefetch ahead;
  /// With several parts: each one's result in float16, [T, heads, parts, D], and for each of those
  /// its largest score and its mass.
  void *partial_outputs = nullptr, *partial_masses = nullptr;

  /// Its own page counts even if it lists none of that page's keys, as it could not be written.
  SPOTWELD_INLINE bool is_lost(const Token& token) const {
    return token.is_lost || (token.length > 0 && !entries.find(token, token.length - 1));
  }

  SPOTWELD_INLINE Key key(std::int64_t t, const Token& token, std::int64_t number) const {
    return key_at(token, indices[t].index_at(number));
  }

  SPOTWELD_INLINE Key key_at(const Token& token, std::int64_t position) const {
    if (position < 0 || position >= token.length) return {{}, -kInfinity};
    const Row entry = entries.find(token, static_cast<std::uint32_t>(position));
    return {entry, entry ? 0 : from_bits(kNanBits)};
  }
};

template <simd::Isa>
void sparse_attention_cpu(const AttentionParams& p);

/// Sixteen-bit queries of a width that the tensor-core kernels take.
constexpr bool suits_tensor_cores(DType dtype, std::int64_t width) {
  return dtype != DType::kFloat32 && width <= 512 && width % 16 == 0;
}

/// Those also need rows that are aligned, and entries that have no scales of their own. If there
/// are several parts, merge_parts() comes after them.
void sparse_attention_mma(const AttentionParams& p, const gpu::Queue& queue);
void sparse_attention_hopper(const AttentionParams& p, const gpu::Queue& queue);
void merge_parts(const AttentionParams& p, const gpu::Queue& queue);

void sparse_attention_scalar(const AttentionParams& p, const gpu::Queue& queue);

}  // namespace spotweld::dsa
