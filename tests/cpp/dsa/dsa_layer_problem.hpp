// A call of a dsa::Layer, and the check of its results by plain loops in double precision.
#pragma once

#include "dsa/dsa_block_problem.hpp"

namespace spotweld::testing {

struct LayerShape {
  DType dtype = DType::kBFloat16;
  std::int64_t hidden = 40, rank = 24, latent = 32, entry = latent;
  std::int64_t heads = 3, query_width = 16, value_width = 8;
  std::int64_t index_heads = 8, index_width = 16;
  dsa::Selection selection = {12, 4, true};
};

inline dsa::LayerWeights layer_weights_of(const Views& v, const dsa::Selection& selection) {
  return {.in_proj = v.at("in_proj"),
          .q_norm = v.at("q_norm"),
          .kv_norm = v.at("kv_norm"),
          .key = key_weights_of(v),
          .q_proj = v.at("q_proj"),
          .key_up = v.at("key_up"),
          .value_up = v.at("value_up"),
          .out_proj = v.at("out_proj"),
          .top_k = selection.top_k,
          .selects_tail = selection.tail};
}

inline dsa::LayerCache layer_cache_of(const Views& v) {
  return {latents_of(v), {v.at("keys"), v.at("pools")}};
}

/// Every step's values are of the order of one. The cache starts with a random past.
inline Problem layer_problem(const Batch& batch, const LayerShape& s) {
  unsigned seed = 30;
  const auto matrix = [&](const Dims& shape) {
    return drawn(s.dtype, shape, ++seed, std::normal_distribution(0.0, 1 / std::sqrt(shape[-1])));
  };
  Problem p{
      batch.with(
          {{"x", HostTensor::random(s.dtype, {batch.count(), s.hidden}, 1)},
           {"out", HostTensor(s.dtype, {batch.count(), s.hidden})},
           {"in_proj", matrix({s.rank + s.latent + 2 * s.index_width + s.index_heads, s.hidden})},
           {"q_norm", HostTensor::random(DType::kFloat32, {s.rank}, 2)},
           {"kv_norm", drawn(DType::kFloat32, {s.latent}, 3, std::normal_distribution(1.0, 0.2))},
           {"q_proj", matrix({s.heads * s.query_width + s.index_heads * s.index_width, s.rank})},
           {"key_up", matrix({s.heads, s.latent, s.query_width})},
           {"value_up", matrix({s.heads, s.value_width, s.latent})},
           {"out_proj", matrix({s.hidden, s.heads * s.value_width})}}),
      {"x", "out"}};
  add_latents(p.tensors, batch, s.latent, s.entry);
  add_index(p.tensors, batch, s.dtype, s.index_width, s.selection.pool_size);
  p.call = [selection = s.selection](const Views& v) {
    const dsa::Layer layer(layer_weights_of(v, selection));
    layer(v.at("x"), layer_cache_of(v), tokens_of(v), v.at("out"), v.at("scratch"));
  };
  p.scratch_bytes = [selection = s.selection, capacity = batch.capacity()](const Views& v) {
    return dsa::Layer(layer_weights_of(v, selection)).scratch_bytes(v.at("x").shape[0], capacity);
  };
  return p;
}

/// A value near a boundary may round either way, and E4M3's steps would swamp every later bound. So
/// it checks what each token stored, and then attends over the cache as the call left it.
class LayerCheck {
 public:
  LayerCheck(const Batch& batch, const LayerShape& shape, const Tensors& after)
      : batch_(batch),
        s_(shape),
        after_(after),
        latents_(DType::kFloat32, {batch.pages() * batch.page_size, shape.latent}),
        ulp_(std::max(ulp_of(shape.dtype), 0x1p-16)) {
    dsa::latent_gather(latents_of(views_of(after)), every_slot(batch).view(), s_.latent,
                       latents_.view());
  }

  void run() const {
    std::int64_t decided = 0;
    for (std::int64_t t = 0; t < batch_.count() && !::testing::Test::HasFailure(); ++t) {
      SCOPED_TRACE(::testing::Message() << "token " << t);
      decided += check_token(t);
    }
    EXPECT_GE(2 * decided, batch_.count());
  }

 private:
  using Vector = std::vector<double>;

  static Vector row(const HostTensor& tensor, std::int64_t index) {
    const std::int64_t width = tensor.view().shape[-1];
    Vector values(width);
    for (std::int64_t i = 0; i < width; ++i) values[i] = tensor[index * width + i];
    return values;
  }

  static double dot(const Vector& a, const Vector& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  static double rms(const Vector& x, double eps = 0) {
    return std::sqrt(dot(x, x) / static_cast<double>(x.size()) + eps);
  }

  static Vector softmax(Vector x) {
    const double peak = x.empty() ? 0 : *std::max_element(x.begin(), x.end());
    double mass = 0;
    for (double& value : x) mass += value = std::exp(value - peak);
    for (double& value : x) value /= mass;
    return x;
  }

  /// By `count` rows of a matrix, from `first` on.
  Vector times(const char* name, std::int64_t first, std::int64_t count, const Vector& x) const {
    Vector y(count);
    for (std::int64_t i = 0; i < count; ++i) y[i] = dot(row(after_.at(name), first + i), x);
    return y;
  }

  Vector normalized(Vector x, const char* weight, double eps) const {
    const double root = rms(x, eps);
    for (std::int64_t i = 0; i < std::ssize(x); ++i) x[i] *= after_.at(weight)[i] / root;
    return x;
  }

  static void expect_near(const char* what, const Vector& actual, const Vector& exact,
                          double relative, double absolute) {
    for (std::size_t i = 0; i < exact.size(); ++i) {
      ASSERT_NEAR(actual[i], exact[i], relative * std::abs(exact[i]) + absolute) << what << i;
    }
  }

  void check_stores(std::int64_t t, const Vector& x) const {
    const std::int64_t slot = batch_.slot(t, batch_.positions[t]), width = s_.index_width;
    const Vector latent = normalized(times("in_proj", s_.rank, s_.latent, x), "kv_norm", 1e-5);
    expect_near("latent ", row(latents_, slot), latent, 0x1p-4, 1e-4);

    Vector entry = times("in_proj", s_.rank + s_.latent, width, x);
    const double mean = std::reduce(entry.begin(), entry.end()) / static_cast<double>(width);
    for (double& value : entry) value -= mean;
    entry = normalized(entry, "norm_weight", 1e-6);
    for (std::int64_t i = 0; i < width; ++i) entry[i] += after_.at("norm_bias")[i];
    const Vector gate = times("in_proj", s_.rank + s_.latent + width, width, x);
    entry.insert(entry.end(), gate.begin(), gate.end());
    const HostTensor& keys = after_.at("keys");
    expect_near("key and gate ", row(keys, slot), entry, ulp_ / 2, 1e-4);

    const std::int64_t size = s_.selection.pool_size, first = slot - size + 1;
    if ((batch_.positions[t] + 1) % size != 0) return;
    Vector pool(width), members(size), logits(size);
    for (std::int64_t column = 0; column < width; ++column) {
      for (std::int64_t i = 0; i < size; ++i) {
        const std::int64_t at = (first + i) * 2 * width + column;
        members[i] = keys[at];
        logits[i] = keys[at + width] + after_.at("ape")[i * width + column];
      }
      pool[column] = dot(softmax(logits), members);
    }
    expect_near("pool ", row(after_.at("pools"), first / size), pool, ulp_ / 2, 1e-4);
  }

  /// Nothing, if the rounding of the queries could change it.
  std::optional<Integers> select(std::int64_t t, const Vector& x, const Vector& q_latent) const {
    const auto [top_k, size, tail] = s_.selection;
    const std::int64_t length = batch_.positions[t] + 1, width = s_.index_width;
    const Vector weights = times("in_proj", s_.rank + s_.latent + 2 * width, s_.index_heads, x);
    Vector scores(length / size);
    for (std::int64_t head = 0; head < s_.index_heads; ++head) {
      const Vector q = times("q_proj", s_.heads * s_.query_width + head * width, width, q_latent);
      for (std::int64_t pool = 0; pool < std::ssize(scores); ++pool) {
        const double product = dot(q, row(after_.at("pools"), batch_.slot(t, pool * size) / size));
        scores[pool] += weights[head] * std::max(product, 0.0) / std::sqrt(s_.index_heads * width);
      }
    }
    Integers best(scores.size());
    std::iota(best.begin(), best.end(), 0);
    std::sort(best.begin(), best.end(), [&](auto a, auto b) { return scores[a] > scores[b]; });
    if (const std::int64_t kept = top_k / size; kept < std::ssize(best)) {
      if (scores[best[kept - 1]] - scores[best[kept]] < 3 * ulp_ * rms(weights)) return {};
      best.resize(kept);
    }
    Integers positions;
    for (const std::int64_t pool : best) {
      for (std::int64_t i = 0; i < size; ++i) positions.push_back(pool * size + i);
    }
    for (std::int64_t i = length / size * size; tail && i < length; ++i) positions.push_back(i);
    return positions;
  }

  Vector attend(std::int64_t t, const Vector& q_latent, const Integers& positions) const {
    std::vector<Vector> latents;
    for (const std::int64_t i : positions) latents.push_back(row(latents_, batch_.slot(t, i)));
    Vector values;
    for (std::int64_t head = 0; head < s_.heads; ++head) {
      const Vector q = times("q_proj", head * s_.query_width, s_.query_width, q_latent);
      const Vector absorbed = times("key_up", head * s_.latent, s_.latent, q);
      Vector scores, sum(s_.latent);
      for (const Vector& c : latents) scores.push_back(dot(absorbed, c) / std::sqrt(q.size()));
      const Vector weights = softmax(scores);
      for (std::size_t i = 0; i < latents.size(); ++i) {
        for (std::int64_t j = 0; j < s_.latent; ++j) sum[j] += weights[i] * latents[i][j];
      }
      const Vector value = times("value_up", head * s_.value_width, s_.value_width, sum);
      values.insert(values.end(), value.begin(), value.end());
    }
    return times("out_proj", 0, s_.hidden, values);
  }

  /// Returns whether its output could be checked.
  bool check_token(std::int64_t t) const {
    const Vector x = row(after_.at("x"), t);
    Vector exact(s_.hidden);
    if (batch_.positions[t] >= 0) {
      check_stores(t, x);
      const Vector q_latent = normalized(times("in_proj", 0, s_.rank, x), "q_norm", 1e-5);
      const std::optional<Integers> positions = select(t, x, q_latent);
      if (!positions) return false;
      exact = attend(t, q_latent, *positions);
    }
    // Up to eight roundings of half an ulp each, whose errors spread over the whole row.
    expect_near("out ", row(after_.at("out"), t), exact, ulp_, 8 * ulp_ * rms(exact));
    return true;
  }

  const Batch& batch_;
  const LayerShape& s_;
  const Tensors& after_;
  HostTensor latents_;
  double ulp_;  ///< For float32, with room for its own sums.
};

/// Two sequences from their start, one that goes on in the middle of a pool, and padding.
inline Batch mixed_batch() {
  return Batch(3, 6, 8).add(2, 0, 27).add(0, -1).add(1, 42, 6).add(0, 0, 3);
}

/// More tokens than a chunk, with a pool that has members on both sides of the cut.
inline Batch batch_of_two_chunks() {
  constexpr std::int64_t kLength = 22;
  Batch batch(dsa::Layer::kChunkTokens / kLength + 1, 3, 8);
  batch.add(0, -1, 1);
  for (std::int64_t i = 0; i < batch.sequences; ++i) batch.add(i, 0, kLength);
  return batch;
}

}  // namespace spotweld::testing
