// sparse_attention on the CPU: a task is a few heads of a token, which share the decoding of each
// key. It goes through the keys once, in FP32, and scales its sums down when a score sets a record.
#include "attention/sparse_mla/sparse_mla_params.hpp"
#include "kv_cache/latent_entry_cpu.hpp"
#include "simd/parallel.hpp"

namespace spotweld::dsa {
namespace {

using namespace simd;

constexpr int kTaskHeads = 8;
using Latent = Floats[kMaxLatentWidth / kLanes];

struct Head {
  Latent q, sum;
  float peak, mass;

  void add(const Latent& latent, int stretches, float scale) {
    Floats dot = Floats::all(0);
    for (int i = 0; i < stretches; ++i) dot = dot + q[i] * latent[i];
    const float score = dot.sum() * scale;
    if (score > peak) {
      const float kept = __builtin_expf(peak - score);
      for (int i = 0; i < stretches; ++i) sum[i] = sum[i] * Floats::all(kept);
      mass *= kept;
      peak = score;
    }
    const float weight = __builtin_expf(score - peak);
    for (int i = 0; i < stretches; ++i) sum[i] = sum[i] + latent[i] * Floats::all(weight);
    mass += weight;
  }
};

template <class T>
__attribute__((flatten)) void attend(const AttentionParams& p, std::int64_t t, Span span) {
  const std::int64_t width = p.cache.width;
  const auto stretches = static_cast<int>(ceil_div(width, kLanes));
  const auto for_each_head_stretch = [&](auto run) {
    for (int head = 0; head < span.count; ++head) {
      const RowIndex index{span.first + head, t, 0};
      for_each_stretch(width, [&](Columns at) { run(head, index, at, at.first / kLanes); });
    }
  };
  Head heads[kTaskHeads];
  for_each_head_stretch([&](int head, const RowIndex& index, Columns at, std::int64_t i) {
    heads[head].q[i] = load_as<T>(p.q[index], at);
    heads[head].sum[i] = Floats::all(0);
    heads[head].peak = -0x1p127F;
    heads[head].mass = 0;
  });

  const Token token = p.tokens[t];
  const float cache_scale = p.cache.load_scale();
  Latent latent;
  for (std::int64_t number = 0; number < p.keys; ++number) {
    const Row entry = p.key(t, token, number).entry;
    if (!entry) continue;
    for_each_stretch(width, [&](Columns at) {
      latent[at.first / kLanes] = load_latent(p.cache, {entry, width}, at, cache_scale);
    });
    for (int head = 0; head < span.count; ++head) heads[head].add(latent, stretches, p.scale);
  }

  for_each_head_stretch([&](int head, const RowIndex& index, Columns at, std::int64_t i) {
    const float mass = heads[head].mass;
    store<T>(p.out[index], at, heads[head].sum[i] * Floats::all(mass == 0 ? 0 : 1 / mass));
  });
}

}  // namespace

template <>
void sparse_attention_cpu<kThisIsa>(const AttentionParams& p) {
  const std::int64_t groups = ceil_div(p.heads, kTaskHeads), tasks = p.tokens.count * groups;
  with_dtype(p.q.first.dtype, [&]<class T> {
    for_each_task(tasks, tasks * p.keys * p.cache.width, [&](std::int64_t task) {
      attend<T>(p, task / groups, span_at(task % groups * kTaskHeads, kTaskHeads, p.heads));
    });
  });
}

}  // namespace spotweld::dsa
