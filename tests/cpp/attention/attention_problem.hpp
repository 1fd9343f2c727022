// Calls of attention() and paged_attention(), with buffers of exactly the size that they need.
#pragma once

#include <numeric>

#include "support/problem.hpp"

namespace spotweld::testing {

enum class KeyLayout : std::uint8_t { kBatched, kPacked, kPaged, kPagedFp8 };

/// A causal call with sinks. The last sequence has `keys` keys and so ends where the buffers do,
/// and those before it have up to 14 fewer. Every layout but kPagedFp8 holds the same values.
struct AttentionCase {
  const char* name;
  KeyLayout layout;
  Integers queries;  ///< For each sequence. A batched call needs them equal.
  std::int64_t keys = 30;
  DType dtype = kBf16;
  std::int64_t heads = 2, kv_heads = 1, qk_dim = 64, v_dim = 64;
  std::int64_t page_size = 5;      ///< It must divide `keys`.
  std::int64_t table_columns = 0;  ///< If this is more than a sequence needs, the rest hold -1.
  AttentionPrecision precision = AttentionPrecision::kFull;

  bool is_paged() const { return layout >= KeyLayout::kPaged; }
};

inline AttentionOptions attention_options(const Views& v) {
  return {.causal = true, .sinks = v.at("sinks")};
}

inline AttentionResult attention_result(const Views& v) { return {v.at("out"), v.at("lse")}; }

inline AttentionSequences attention_sequences(const Views& v) {
  if (!v.contains("cu_seqlens_q")) return {.key_lengths = v.at("lengths")};
  return {v.at("cu_seqlens_q"), v.at("cu_seqlens_k"), v.at("lengths")};
}

inline PagedSequences paged_sequences(const Views& v) {
  return {v.at("block_table"), v.at("lengths"), v.at("cu_seqlens_q")};
}

inline KvCache kv_cache_of(const Views& v) {
  if (!v.contains("k_scale")) return {v.at("k"), v.at("v")};
  return {v.at("k"), v.at("v"), v.at("k_scale"), 0.75F};
}

/// E4M3 codes of either sign, below 2 in magnitude.
inline HostTensor random_codes(const Dims& shape, unsigned seed) {
  Bytes codes(std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
  std::mt19937 engine(seed);
  for (std::uint8_t& code : codes) code = engine() & 0xBF;
  return HostTensor::of(DType::kFloat8E4M3, shape, codes);
}

inline Tensors attention_tensors(const AttentionCase& c) {
  const std::int64_t batch = std::ssize(c.queries), pages = c.keys / c.page_size;
  const std::int64_t columns = std::max(pages, c.table_columns);
  Integers q_offsets{0}, k_offsets{0}, lengths, table(batch * columns, -1);
  for (std::int64_t b = 0; b < batch; ++b) {
    q_offsets.push_back(q_offsets.back() + c.queries[b]);
    k_offsets.push_back(k_offsets.back() + c.keys);
    lengths.push_back(c.keys - (batch - 1 - b) % 3 * 7);
    std::iota(table.begin() + b * columns, table.begin() + b * columns + pages, b * pages);
  }

  const bool is_batched = c.layout == KeyLayout::kBatched,
             is_fp8 = c.layout == KeyLayout::kPagedFp8;
  const Dims q_heads =
      is_batched ? Dims{batch, c.queries[0], c.heads} : Dims{q_offsets.back(), c.heads};
  const Dims kv_heads = is_batched     ? Dims{batch, c.keys, c.kv_heads}
                        : c.is_paged() ? Dims{batch * pages, c.page_size, c.kv_heads}
                                       : Dims{batch * c.keys, c.kv_heads};
  const auto with_width = [](Dims shape, std::int64_t width) {
    shape.push_back(width);
    return shape;
  };
  const auto cached = [&](std::int64_t width, unsigned seed) {
    const Dims shape = with_width(kv_heads, width);
    return is_fp8 ? random_codes(shape, seed) : HostTensor::random(c.dtype, shape, seed);
  };
  Tensors tensors{{"q", HostTensor::random(c.dtype, with_width(q_heads, c.qk_dim), 1)},
                  {"k", cached(c.qk_dim, 2)},
                  {"v", cached(c.v_dim, 3)},
                  {"sinks", HostTensor::random(kF32, {c.heads}, 4)},
                  {"lengths", index_tensor(DType::kInt32, {batch}, lengths)},
                  {"out", HostTensor(c.dtype, with_width(q_heads, c.v_dim))},
                  {"lse", HostTensor(kF32, q_heads)}};
  const auto add_if = [&](bool is_needed, const char* name, const HostTensor& tensor) {
    if (is_needed) tensors.emplace(name, tensor);
  };
  add_if(!is_batched, "cu_seqlens_q", index_tensor(DType::kInt32, {batch + 1}, q_offsets));
  add_if(c.layout == KeyLayout::kPacked, "cu_seqlens_k",
         index_tensor(DType::kInt32, {batch + 1}, k_offsets));
  add_if(c.is_paged(), "block_table", index_tensor(DType::kInt32, {batch, columns}, table));
  add_if(is_fp8, "k_scale", HostTensor::of(kF32, {c.kv_heads}, std::vector(c.kv_heads, 1.5F)));
  return tensors;
}

inline Problem problem_of(const AttentionCase& c) {
  Problem p{attention_tensors(c), {"q"}};
  if (c.is_paged()) {
    p.scratch_bytes = [](const Views& v) {
      return paged_attention_scratch_bytes(v.at("q"), kv_cache_of(v), paged_sequences(v),
                                           attention_result(v));
    };
    p.call = [](const Views& v) {
      paged_attention(v.at("q"), kv_cache_of(v), paged_sequences(v), attention_options(v),
                      attention_result(v), v.at("scratch"));
    };
    return p;
  }
  p.scratch_bytes = [precision = c.precision](const Views& v) {
    return attention_scratch_bytes(v.at("q"), v.at("k"), v.at("v"), attention_sequences(v),
                                   precision, attention_result(v));
  };
  p.call = [precision = c.precision](const Views& v) {
    spotweld::attention(v.at("q"), v.at("k"), v.at("v"), attention_sequences(v),
                        attention_options(v), precision, attention_result(v), v.at("scratch"));
  };
  return p;
}

}  // namespace spotweld::testing
