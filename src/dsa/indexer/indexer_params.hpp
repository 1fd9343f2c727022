// The indexer of DSA: the parameters that index_write and index_scores pass to their back ends.
//
// DSA (DeepSeek sparse attention) lets each token attend only to the top-k earlier tokens. The
// indexer is the small, cheap attention that ranks them. It ranks pools and not single tokens: a
// pool is a group of `pool_size` consecutive tokens that share one index key.
//
//   index_write    stores each token's LayerNorm(key) and gate. The token that completes a pool
//                  also stores the pool's key, which in each channel is
//                  sum over members s of softmax(gate + ape)[s] * key[s].
//   index_scores   gives each complete pool that a token can see the score
//                  scale * sum over heads j of weights[j] * relu(q[j] . pool key).
//
// `ape` is a learned embedding of a member's position in its pool. A page holds whole pools.
#pragma once

#include <cstdint>

#include "core/elements.hpp"
#include "core/inverse_root.hpp"
#include "gpu/runtime/queue.hpp"
#include "kv_cache/page_table.hpp"
#include "simd/isa.hpp"

namespace spotweld::dsa {

inline constexpr int kMaxPoolSize = 64;

/// The LayerNorm statistics of a key.
struct Moments {
  float mean;
  float rstd;
};

/// Where to read a token's key and gate: from the call's inputs, or from the cache.
struct KeySource {
  Row key, gate;
  bool is_cached = false;  ///< If true, the key is already normalized and `moments` is unused.
  Moments moments = {};
};

struct KeyAndGate {
  float key, gate;
};

struct IndexWriteParams {
  PageTable page_table;
  Matrix key, gate, ape;
  Row norm_weight, norm_bias;
  PagedRows keys, pools;
  FastDivmod pool_size;
  std::int64_t width = 0;
  float eps = 0;

  /// Returns the source for token `t` of this call, with its LayerNorm statistics. The back end
  /// supplies the reduction: `sum(term)` must add up `term(column)` over all columns.
  template <class Sum>
  SPOTWELD_INLINE KeySource from_input(std::int64_t t, Sum sum) const {
    const Row row = key[t];
    const auto count = static_cast<float>(width);
    const float mean = sum([&](std::int64_t column) { return value_at(row, column); }) / count;
    const float squares = sum([&](std::int64_t column) {
      const float deviation = value_at(row, column) - mean;
      return deviation * deviation;
    });
    return {row, gate[t], false, {mean, inverse_root(squares / count, eps)}};
  }

  /// Returns the source for the cached token `distance` rows before `entry`, in the same page.
  SPOTWELD_INLINE KeySource from_cache(Row entry, std::int64_t distance) const {
    entry.data -= distance * keys.rows.stride_bytes[0];
    KeySource source{entry, entry, true};
    source.gate.data += width * entry.step * size_of(entry.dtype);
    return source;
  }

  /// Returns one channel of the normalized key and of the gate, rounded to the cache's dtype. A
  /// pool's key therefore has the same bits whether its members come from the inputs or from the
  /// cache.
  SPOTWELD_INLINE KeyAndGate read(const KeySource& source, std::int64_t column) const {
    const float x = value_at(source.key, column);
    const float normalized = (x - source.moments.mean) * source.moments.rstd;
    const float y = normalized * value_at(norm_weight, column) + value_at(norm_bias, column);
    const DType dtype = keys.rows.first.dtype;
    return {rounded_to(dtype, source.is_cached ? x : y),
            rounded_to(dtype, value_at(source.gate, column))};
  }

  SPOTWELD_INLINE void store(const Row& entry, std::int64_t column, KeyAndGate values) const {
    set_value(entry, column, values.key);
    set_value(entry, width + column, values.gate);
  }

  /// Returns one channel of a pool's key, by an online softmax over the members' gates.
  /// `source_of(member)` gives each member's KeySource.
  template <class SourceOf>
  SPOTWELD_INLINE float pooled_key(std::int64_t column, SourceOf source_of) const {
    constexpr int kUnroll = 4;
    const auto size = static_cast<int>(pool_size.divisor());
    float max_gate = -0x1p127F, denominator = 0, acc = 0;
    for (int first = 0; first < size; first += kUnroll) {
      KeyAndGate members[kUnroll];
      float new_max = max_gate;
      for (int i = 0; i < kUnroll; ++i) {
        const int member = first + i < size ? first + i : first;
        members[i] = read(source_of(member), column);
        members[i].gate += value_at(ape[member], column);
        new_max = members[i].gate > new_max ? members[i].gate : new_max;
      }
      const float rescale = __builtin_expf(max_gate - new_max);
      max_gate = new_max, denominator *= rescale, acc *= rescale;
      for (int i = 0; i < kUnroll; ++i) {
        const float weight = __builtin_expf(members[i].gate - max_gate);
        denominator += first + i < size ? weight : 0;
        acc += first + i < size ? weight * members[i].key : 0;
      }
    }
    return acc / denominator;
  }
};

/// Lets the DSA layer skip the scores that its top-k will not read. The defaults write them all.
struct ScoreExtent {
  bool fills_rest = true;        ///< Whether columns that get no score are set to -inf.
  std::uint32_t skip_up_to = 0;  ///< A token that sees at most this many pools gets no scores.
};

struct IndexScoresParams {
  PageTable page_table;
  Rows q;  ///< Indexed by {head, token}.
  Matrix weights, out;
  PagedRows pools;
  FastDivmod pool_size;
  std::int64_t heads = 0, width = 0;
  std::uint32_t columns = 0;
  float scale = 1;
  ScoreExtent extent;

  SPOTWELD_INLINE Row query(std::int64_t t, std::int64_t head) const {
    return q[RowIndex{head, t, 0}];
  }

  SPOTWELD_INLINE std::uint32_t pools_to_score(const Token& token) const {
    const std::uint32_t count = pool_size(token.length).quotient;
    return count > extent.skip_up_to ? count : 0;
  }

  /// The value of a column that gets no score.
  SPOTWELD_INLINE static float fill_value(const Token& token) {
    return token.out_of_range ? from_bits(kNanBits) : -kInfinity;
  }

  SPOTWELD_INLINE void put(std::int64_t t, std::uint32_t pool, float score) const {
    out[t].as<float>()[pool * out.first.step] = score;
  }
};

template <simd::Isa>
void index_write_cpu(const IndexWriteParams& p);
void index_write_cuda(const IndexWriteParams& p, const gpu::Queue& queue);

template <simd::Isa>
void index_scores_cpu(const IndexScoresParams& p);
void index_scores_cuda(const IndexScoresParams& p, const gpu::Queue& queue);

}  // namespace spotweld::dsa
