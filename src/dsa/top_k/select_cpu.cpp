// select_tokens on the CPU. One thread handles a token. A radix select finds the k-th largest
// score, and a pass in pool order then writes the pools that reach it.
#include "dsa/top_k/select_params.hpp"
#include "simd/floats.hpp"
#include "simd/parallel.hpp"

namespace spotweld::dsa {
namespace {

using namespace simd;

/// Writes the k best pools of a row that has more than k.
void select_top_k(const TopKRow& row, std::uint32_t k) {
  RadixSelect search(k, DType::kFloat32, -kInfinity, -kInfinity, kInfinity);
  search.finish([&](auto count) {
    for (std::uint32_t pool = 0; pool < row.pools; ++pool) count(row.score(pool));
  });
  const float threshold = search.threshold();
  std::uint32_t ties = k;
  for (std::uint32_t pool = 0; pool < row.pools; ++pool) ties -= row.score(pool) > threshold;
  for (std::uint32_t pool = 0, rank = 0; pool < row.pools; ++pool) {
    const bool tied = row.score(pool) == threshold && ties > 0;
    if (tied || row.score(pool) > threshold) row.store_pool(rank++, pool);
    ties -= tied;
  }
}

}  // namespace

template <>
void select_tokens_cpu<kThisIsa>(const SelectParams& p) {
  for_each_task(p.tokens, p.tokens * p.width, [&](std::int64_t token) {
    const TopKRow row = p[token];
    const std::uint32_t selected = row.pools < p.k ? row.pools : p.k;
    if (row.pools > selected) {
      select_top_k(row, selected);
    } else {
      for (std::uint32_t pool = 0; pool < selected; ++pool) row.store_pool(pool, pool);
    }
    for (std::uint32_t column = selected * row.pool_size; column < p.width; ++column) {
      row.store(column, row.tail_or_padding(selected, column));
    }
  });
}

}  // namespace spotweld::dsa
