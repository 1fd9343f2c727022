// Calls of the DSA block's operators, described on the host and run on any back end.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "support/problem.hpp"

namespace spotweld::testing {

/// From `draw(engine)`.
template <class Draw>
HostTensor drawn(DType dtype, const Dims& shape, unsigned seed, Draw draw) {
  HostTensor tensor(dtype, shape);
  std::minstd_rand engine(seed);
  const std::int64_t count = tensor.view().numel();
  for (std::int64_t i = 0; i < count; ++i) tensor.set(i, static_cast<float>(draw(engine)));
  return tensor;
}

/// Sums of their products are exact in FP32, in any order.
inline HostTensor small_integers(DType dtype, const Dims& shape, unsigned seed) {
  return drawn(dtype, shape, seed, [](auto& engine) { return static_cast<int>(engine() % 9) - 4; });
}

/// A call's tokens, in sequences whose pages are shuffled and fill the cache.
struct Batch {
  Batch(std::int64_t sequences, std::int64_t pages_each, std::int64_t page_size)
      : sequences(sequences),
        pages_each(pages_each),
        page_size(page_size),
        table(sequences * pages_each) {
    std::iota(table.begin(), table.end(), 0);
    std::shuffle(table.begin(), table.end(), std::minstd_rand(7));
  }

  /// So many tokens of a sequence, from a position on.
  Batch& add(std::int64_t sequence, std::int64_t first, std::int64_t count = 1) {
    for (std::int64_t i = 0; i < count; ++i) {
      seq_ids.push_back(sequence);
      positions.push_back(first + i);
    }
    return *this;
  }

  std::int64_t count() const { return std::ssize(positions); }
  std::int64_t pages() const { return sequences * pages_each; }
  std::int64_t capacity() const { return pages_each * page_size; }
  std::int64_t slot(std::int64_t token, std::int64_t position) const {
    return table[seq_ids[token] * pages_each + position / page_size] * page_size +
           position % page_size;
  }

  /// With a problem's other tensors.
  Tensors with(Tensors others) const {
    others.emplace("block_table", index_tensor(dtype, {sequences, pages_each}, table));
    others.emplace("positions", index_tensor(dtype, {count()}, positions));
    if (names_sequences) others.emplace("seq_ids", index_tensor(dtype, {count()}, seq_ids));
    return others;
  }

  std::int64_t sequences, pages_each, page_size;
  Integers table, positions, seq_ids;
  DType dtype = DType::kInt32;
  bool names_sequences = true;
};

inline dsa::Tokens tokens_of(const Views& v) {
  dsa::Tokens tokens{v.at("block_table"), v.at("positions")};
  if (v.contains("seq_ids")) tokens.seq_ids = v.at("seq_ids");
  return tokens;
}

inline dsa::KeyWeights key_weights_of(const Views& v) {
  return {v.at("norm_weight"), v.at("norm_bias"), v.at("ape")};
}

inline dsa::LatentCache latents_of(const Views& v) {
  if (v.contains("cache_scale")) return {v.at("latents"), v.at("cache_scale")};
  return {v.at("latents")};
}

inline HostTensor every_slot(const Batch& batch) {
  Integers slots(batch.pages() * batch.page_size);
  std::iota(slots.begin(), slots.end(), 0);
  return index_tensor(DType::kInt64, {std::ssize(slots)}, slots);
}

/// A cache full of standard normal latents.
inline void add_latents(Tensors& tensors, const Batch& batch, std::int64_t width,
                        std::int64_t entry) {
  tensors.emplace("latents", HostTensor(DType::kUInt8, {batch.pages(), batch.page_size, entry}));
  if (entry <= width + dsa::kRopeWidth) {
    tensors.emplace("cache_scale", HostTensor::of<float>(DType::kFloat32, {1}, {0.03F}));
  }
  const HostTensor slots = every_slot(batch);
  const auto values = HostTensor::random(DType::kFloat32, {slots.view().numel(), width}, 11);
  dsa::latent_write({values.view()}, {}, latents_of(views_of(tensors)), slots.view(), 0);
}

/// The key weights, and an index cache full of standard normal values.
inline void add_index(Tensors& tensors, const Batch& batch, DType dtype, std::int64_t width,
                      std::int64_t pool_size) {
  const std::int64_t pages = batch.pages(), rows = batch.page_size;
  tensors.insert({{"norm_weight", HostTensor::random(DType::kFloat32, {width}, 21)},
                  {"norm_bias", HostTensor::random(DType::kFloat32, {width}, 22)},
                  {"ape", HostTensor::random(DType::kFloat32, {pool_size, width}, 23)},
                  {"keys", HostTensor::random(dtype, {pages, rows, 2 * width}, 24)},
                  {"pools", HostTensor::random(dtype, {pages, rows / pool_size, width}, 25)}});
}

inline Problem write_problem(const Batch& batch, DType dtype, std::int64_t width,
                             std::int64_t pool_size) {
  Problem p{batch.with({{"key", HostTensor::random(dtype, {batch.count(), width}, 1)},
                        {"gate", HostTensor::random(dtype, {batch.count(), width}, 2)}}),
            {"key", "gate"}};
  add_index(p.tensors, batch, dtype, width, pool_size);
  p.call = [](const Views& v) {
    dsa::index_write(v.at("key"), v.at("gate"), key_weights_of(v), {v.at("keys"), v.at("pools")},
                     tokens_of(v));
  };
  return p;
}

/// Its scores are exact. A pool has four tokens.
inline Problem scores_problem(const Batch& batch, DType dtype, std::int64_t heads,
                              std::int64_t width) {
  return {
      batch.with({{"q", small_integers(dtype, {batch.count(), heads, width}, 1)},
                  {"weights", small_integers(dtype, {batch.count(), heads}, 2)},
                  {"pools", small_integers(dtype, {batch.pages(), batch.page_size / 4, width}, 3)},
                  {"out", HostTensor(DType::kFloat32, {batch.count(), batch.capacity() / 4})}}),
      {"q", "weights", "out"},
      [](const Views& v) {
        dsa::index_scores(v.at("q"), v.at("weights"), v.at("pools"), 4, tokens_of(v), 0.25F,
                          v.at("out"));
      }};
}

inline Problem select_problem(const HostTensor& scores, const Integers& positions,
                              const dsa::Selection& selection) {
  const std::int64_t count = std::ssize(positions);
  return {{{"scores", scores},
           {"positions", index_tensor(DType::kInt64, {count}, positions)},
           {"out", HostTensor::of(DType::kInt32, {count, selection.width()},
                                  std::vector<std::int32_t>(count * selection.width(), -9))}},
          {"scores", "out"},
          [selection](const Views& v) {
            dsa::select_tokens(v.at("scores"), v.at("positions"), selection, v.at("out"));
          }};
}

struct AttentionSizes {
  std::int64_t heads, width, keys;
  std::int64_t entry = width;
};

/// A token lists no more keys than it has positions. A few are negative, or just after it.
inline Problem attention_problem(const Batch& batch, DType dtype, const AttentionSizes& sizes) {
  const auto [heads, width, keys, entry] = sizes;
  Integers indices(batch.count() * keys, -1);
  std::minstd_rand engine(5);
  for (std::int64_t t = 0; t < batch.count(); ++t) {
    const std::int64_t length = batch.positions[t] + 1;
    for (std::int64_t i = 0; i < std::min(length, keys); ++i) {
      const std::int64_t seen = static_cast<std::int64_t>(engine()) % length;
      indices[t * keys + i] = i % 23 == 5 ? -3 : i % 23 == 9 ? length : seen;
    }
  }
  Problem p{batch.with({{"q", HostTensor::random(dtype, {batch.count(), heads, width}, 1)},
                        {"indices", index_tensor(batch.dtype, {batch.count(), keys}, indices)},
                        {"out", HostTensor(dtype, {batch.count(), heads, width})}}),
            {"q", "indices", "out"}};
  add_latents(p.tensors, batch, width, entry);
  p.call = [scale = static_cast<float>(2 / std::sqrt(width))](const Views& v) {
    dsa::sparse_attention(v.at("q"), latents_of(v), v.at("indices"), tokens_of(v), scale,
                          v.at("out"), v.at("scratch"));
  };
  p.scratch_bytes = [](const Views& v) {
    return dsa::sparse_attention_scratch_bytes(v.at("q"), v.at("indices"));
  };
  return p;
}

/// Its sums are exact. `shape` is [T, heads, N, K].
inline Problem head_linear_problem(DType dtype, DType out_dtype, const Dims& shape) {
  return {{{"x", small_integers(dtype, {shape[0], shape[1], shape[3]}, 1)},
           {"weight", small_integers(dtype, {shape[1], shape[2], shape[3]}, 2)},
           {"out", HostTensor(out_dtype, {shape[0], shape[1], shape[2]})}},
          {"x", "out"},
          [](const Views& v) { dsa::head_linear(v.at("x"), v.at("weight"), v.at("out")); }};
}

}  // namespace spotweld::testing
