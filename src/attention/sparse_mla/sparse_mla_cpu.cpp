// Sparse MLA on the CPU. A task is up to eight heads of one token, so that each key is decoded once
// for all of them. It makes one pass over the keys with an online softmax in FP32, and rescales the
// accumulator only when the row max grows.
#include "attention/sparse_mla/sparse_mla_params.hpp"
#include "kv_cache/latent_entry_cpu.hpp"
#include "simd/parallel.hpp"

namespace spotweld::dsa {
namespace {

using namespace simd;

constexpr int kTaskHeads = 8;
using Latent = Floats[kMaxLatentWidth / kLanes];

/// One head's query and the state of its online softmax.
struct Head {
  Latent q, acc;
  float row_max, row_sum;

  void add(const Latent& latent, int chunks, float scale) {
    Floats dot = Floats::all(0);
    for (int i = 0; i < chunks; ++i) dot = dot + q[i] * latent[i];
    const float score = dot.sum() * scale;
    if (score > row_max) {
      const float rescale = __builtin_expf(row_max - score);
      for (int i = 0; i < chunks; ++i) acc[i] = acc[i] * Floats::all(rescale);
      row_sum *= rescale;
      row_max = score;
    }
    const float prob = __builtin_expf(score - row_max);
    for (int i = 0; i < chunks; ++i) acc[i] = acc[i] + latent[i] * Floats::all(prob);
    row_sum += prob;
  }
};

template <class T>
__attribute__((flatten)) void attend(const SparseMlaParams& p, std::int64_t t, Span task_heads) {
  const std::int64_t width = p.cache.width;
  const auto chunks = static_cast<int>(ceil_div(width, kLanes));
  const auto for_each_head_chunk = [&](auto run) {
    for (int head = 0; head < task_heads.count; ++head) {
      const RowIndex index{task_heads.first + head, t, 0};
      for_each_chunk(width, [&](Columns at) { run(head, index, at, at.first / kLanes); });
    }
  };
  Head heads[kTaskHeads];
  for_each_head_chunk([&](int head, const RowIndex& index, Columns at, std::int64_t i) {
    heads[head].q[i] = load_as<T>(p.q[index], at);
    heads[head].acc[i] = Floats::all(0);
    heads[head].row_max = -0x1p127F;
    heads[head].row_sum = 0;
  });

  const Token token = p.page_table.token(t);
  const float cache_scale = p.cache.load_scale();
  Latent latent;
  for (std::int64_t key = 0; key < p.top_k; ++key) {
    const Row entry = p.key(t, token, key).entry;
    if (!entry) continue;
    for_each_chunk(width, [&](Columns at) {
      latent[at.first / kLanes] = load_latent(p.cache, {entry, width}, at, cache_scale);
    });
    for (int head = 0; head < task_heads.count; ++head) heads[head].add(latent, chunks, p.scale);
  }

  for_each_head_chunk([&](int head, const RowIndex& index, Columns at, std::int64_t i) {
    const float row_sum = heads[head].row_sum;
    store<T>(p.out[index], at, heads[head].acc[i] * Floats::all(row_sum == 0 ? 0 : 1 / row_sum));
  });
}

}  // namespace

template <>
void sparse_mla_cpu<kThisIsa>(const SparseMlaParams& p) {
  const std::int64_t head_groups = ceil_div(p.heads, kTaskHeads),
                     tasks = p.page_table.num_tokens * head_groups;
  with_dtype(p.q.first.dtype, [&]<class T> {
    for_each_task(tasks, tasks * p.top_k * p.cache.width, [&](std::int64_t task) {
      attend<T>(p, task / head_groups,
                span_at(task % head_groups * kTaskHeads, kTaskHeads, p.heads));
    });
  });
}

}  // namespace spotweld::dsa
