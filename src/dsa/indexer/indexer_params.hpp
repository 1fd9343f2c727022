// What the indexer's entry points hand to their back ends.
#pragma once

#include <cstdint>

#include "core/elements.hpp"
#include "core/inverse_root.hpp"
#include "gpu/runtime/queue.hpp"
#include "kv_cache/page_table.hpp"
#include "simd/isa.hpp"

namespace spotweld::dsa {

inline constexpr int kMaxPoolSize = 64;

/// Of a key before its LayerNorm.
struct Moments {
  float mean;
  float inverse_deviation;
};

/// Where a token's key and gate come from.
struct Source {
  Row key, gate;
  bool is_stored = false;  ///< They are the cache's, and so the key is normalized.
  Moments moments = {};
};

struct KeyAndGate {
  float key, gate;
};

struct IndexWriteParams {
  Paging tokens;
  Matrix key, gate, ape;
  Row norm_weight, norm_bias;
  PagedRows keys, pools;
  FastDivmod pool_size;
  std::int64_t width = 0;
  float eps = 0;

  /// A token of the call. `sum(term)` adds up `term(column)` over a row.
  template <class Sum>
  SPOTWELD_INLINE Source fresh(std::int64_t token, Sum sum) const {
    const Row row = key[token];
    const auto count = static_cast<float>(width);
    const float mean = sum([&](std::int64_t column) { return value_at(row, column); }) / count;
    const float squares = sum([&](std::int64_t column) {
      const float deviation = value_at(row, column) - mean;
      return deviation * deviation;
    });
    return {row, gate[token], false, {mean, inverse_root(squares / count, eps)}};
  }

  /// The one that is `back` places before an entry of the cache, in its page.
  SPOTWELD_INLINE Source stored(Row entry, std::int64_t back) const {
    entry.data -= back * keys.rows.stride_bytes[0];
    Source source{entry, entry, true};
    source.gate.data += width * entry.step * size_of(entry.dtype);
    return source;
  }

  /// As the cache holds them, or will.
  SPOTWELD_INLINE KeyAndGate read(const Source& source, std::int64_t column) const {
    const float x = value_at(source.key, column);
    const float normal = (x - source.moments.mean) * source.moments.inverse_deviation;
    const float y = normal * value_at(norm_weight, column) + value_at(norm_bias, column);
    const DType dtype = keys.rows.first.dtype;
    return {rounded_to(dtype, source.is_stored ? x : y),
            rounded_to(dtype, value_at(source.gate, column))};
  }

  SPOTWELD_INLINE void store(const Row& entry, std::int64_t column, KeyAndGate values) const {
    set_value(entry, column, values.key);
    set_value(entry, width + column, values.gate);
  }

  /// One channel of a pool's key, in one pass over `source_of(member)`, a few at a time.
  template <class SourceOf>
  SPOTWELD_INLINE float pooled(std::int64_t column, SourceOf source_of) const {
    constexpr int kAtOnce = 4;
    const auto size = static_cast<int>(pool_size.divisor());
    float peak = -0x1p127F, mass = 0, sum = 0;
    for (int first = 0; first < size; first += kAtOnce) {
      KeyAndGate members[kAtOnce];
      float raised = peak;
      for (int i = 0; i < kAtOnce; ++i) {
        const int member = first + i < size ? first + i : first;
        members[i] = read(source_of(member), column);
        members[i].gate += value_at(ape[member], column);
        raised = members[i].gate > raised ? members[i].gate : raised;
      }
      const float kept = __builtin_expf(peak - raised);
      peak = raised, mass *= kept, sum *= kept;
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = __builtin_expf(members[i].gate - peak);
        mass += first + i < size ? weight : 0;
        sum += first + i < size ? weight * members[i].key : 0;
      }
    }
    return sum / mass;
  }
};

/// Which scores a call writes.
struct ScoreExtent {
  bool fills = true;         ///< Those past a token's pools become -inf.
  std::uint32_t unread = 0;  ///< A token with at most this many pools needs none.
};

struct ScoreParams {
  Paging tokens;
  Rows q;  ///< Along the heads, and then the tokens.
  Matrix weights, out;
  PagedRows pools;
  FastDivmod pool_size;
  std::int64_t heads = 0, width = 0;
  std::uint32_t columns = 0;
  float scale = 1;
  ScoreExtent extent;

  SPOTWELD_INLINE Row query(std::int64_t token, std::int64_t head) const {
    return q[RowIndex{head, token, 0}];
  }

  /// How many of a token's pools are scored.
  SPOTWELD_INLINE std::uint32_t scored(const Token& token) const {
    const std::uint32_t count = pool_size(token.length).quotient;
    return count > extent.unread ? count : 0;
  }

  SPOTWELD_INLINE static float filler(const Token& token) {
    return token.is_lost ? from_bits(kNanBits) : -kInfinity;
  }

  SPOTWELD_INLINE void put(std::int64_t token, std::uint32_t pool, float score) const {
    out[token].as<float>()[pool * out.first.step] = score;
  }
};

template <simd::Isa>
void index_write_cpu(const IndexWriteParams& p);
void index_write_cuda(const IndexWriteParams& p, const gpu::Queue& queue);

template <simd::Isa>
void index_scores_cpu(const ScoreParams& p);
void index_scores_cuda(const ScoreParams& p, const gpu::Queue& queue);

}  // namespace spotweld::dsa
