// The indexer on the CPU. index_write first stores every token's key and gate, and then computes
// the completed pools from the cache. A task of index_scores is one token and up to 256 of its
// pools.
#include "dsa/indexer/indexer_params.hpp"
#include "simd/parallel.hpp"
#include "simd/row_sum.hpp"

namespace spotweld::dsa {
namespace {

using namespace simd;

constexpr int kTaskPools = 256;

void write_key(const IndexWriteParams& p, std::int64_t t) {
  const Token token = p.page_table.token(t);
  if (token.length == 0) return;
  const KeySource source = p.from_input(t, [&](auto term) {
    double total = 0;
    for (std::int64_t column = 0; column < p.width; ++column) total += term(column);
    return static_cast<float>(total);
  });
  const Row entry = p.keys.find(token, token.length - 1);
  for (std::int64_t column = 0; column < p.width; ++column) {
    p.store(entry, column, p.read(source, column));
  }
}

void write_pool(const IndexWriteParams& p, std::int64_t t) {
  const Token token = p.page_table.token(t);
  const FastDivmod::Result pools = p.pool_size(token.length);
  if (token.length == 0 || pools.remainder != 0) return;
  const Row entry = p.keys.find(token, token.length - 1);
  const Row pool = p.pools.find(token, pools.quotient - 1);
  const auto source_of = [&](int member) {
    return p.from_cache(entry, p.pool_size.divisor() - 1 - member);
  };
  for (std::int64_t column = 0; column < p.width; ++column) {
    set_value(pool, column, p.pooled_key(column, source_of));
  }
}

template <class T>
__attribute__((flatten)) float score(const IndexScoresParams& p, std::int64_t t, const Row& pool) {
  float total = 0;
  for (std::int64_t head = 0; head < p.heads; ++head) {
    const Row q = p.query(t, head);
    RowSum dot;
    for_each_chunk(p.width,
                   [&](Columns at) { dot.add(at, load_as<T>(q, at) * load_as<T>(pool, at)); });
    const float product = dot.total();
    total += value_at(p.weights[t], head) * (product < 0 ? 0 : product);
  }
  return total * p.scale;
}

}  // namespace

template <>
void index_write_cpu<kThisIsa>(const IndexWriteParams& p) {
  const std::int64_t count = p.page_table.num_tokens;
  for_each_task(count, count * p.width, [&](std::int64_t t) { write_key(p, t); });
  for_each_task(count, count * p.width, [&](std::int64_t t) { write_pool(p, t); });
}

template <>
void index_scores_cpu<kThisIsa>(const IndexScoresParams& p) {
  const std::int64_t count = p.page_table.num_tokens,
                     tasks_per_token = ceil_div(std::int64_t{p.columns}, kTaskPools);
  with_dtype(p.q.first.dtype, [&]<class T> {
    for_each_task(count * tasks_per_token, count * p.columns * p.width, [&](std::int64_t task) {
      const std::int64_t t = task / tasks_per_token;
      const Token token = p.page_table.token(t);
      const Span range = span_at(task % tasks_per_token * kTaskPools, kTaskPools, p.columns);
      for (auto pool = static_cast<std::uint32_t>(range.first); pool < range.end(); ++pool) {
        if (pool < p.pools_to_score(token)) {
          p.put(t, pool, score<T>(p, t, p.pools.find(token, pool)));
        } else if (p.extent.fills_rest) {
          p.put(t, pool, IndexScoresParams::fill_value(token));
        }
      }
    });
  });
}

}  // namespace spotweld::dsa
