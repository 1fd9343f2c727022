// select_tokens on the CPU: a thread to a token, with the sampler's search for the k-th score.
#include "dsa/top_k/select_params.hpp"
#include "simd/floats.hpp"
#include "simd/parallel.hpp"

namespace spotweld::dsa {
namespace {

using namespace simd;

/// Of more than k pools.
void choose_best(const Candidates& row, std::uint32_t k) {
  KthSearch search(k, DType::kFloat32, -kInfinity, -kInfinity, kInfinity);
  search.finish([&](auto count) {
    for (std::uint32_t pool = 0; pool < row.pools; ++pool) count(row.score(pool));
  });
  const float floor = search.floor();
  std::uint32_t ties = k;
  for (std::uint32_t pool = 0; pool < row.pools; ++pool) ties -= row.score(pool) > floor;
  for (std::uint32_t pool = 0, rank = 0; pool < row.pools; ++pool) {
    const bool tied = row.score(pool) == floor && ties > 0;
    if (tied || row.score(pool) > floor) row.put_pool(rank++, pool);
    ties -= tied;
  }
}

}  // namespace

template <>
void select_tokens_cpu<kThisIsa>(const SelectParams& p) {
  for_each_task(p.tokens, p.tokens * p.width, [&](std::int64_t token) {
    const Candidates row = p[token];
    const std::uint32_t chosen = row.pools < p.k ? row.pools : p.k;
    if (row.pools > chosen) {
      choose_best(row, chosen);
    } else {
      for (std::uint32_t pool = 0; pool < chosen; ++pool) row.put_pool(pool, pool);
    }
    for (std::uint32_t place = chosen * row.pool_size; place < p.width; ++place) {
      row.put(place, row.after(chosen, place));
    }
  });
}

}  // namespace spotweld::dsa
