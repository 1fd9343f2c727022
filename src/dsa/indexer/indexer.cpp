// The entry points of index_write and index_scores, which validate and pick a back end.
// indexer_params.hpp gives the formulas.
#include "dsa/indexer/indexer.hpp"

#include <string>

namespace spotweld::dsa {

std::int64_t check_key_weights(Check& check, const KeyWeights& weights, DType dtype) {
  const Dims& shape = weights.ape.shape;
  const Argument ape = check.input("ape", weights.ape).dtype({dtype, DType::kFloat32});
  if (shape.rank() != 2 || shape[0] < 1 || shape[0] > kMaxPoolSize) {
    ape.fail("shape", "[pool size, D], with a pool size from 1 to 64", to_string(shape));
  }
  check.input("norm_weight", weights.norm_weight).dtype({dtype, DType::kFloat32}).shape({shape[1]});
  check.input("norm_bias", weights.norm_bias).dtype({dtype, DType::kFloat32}).shape({shape[1]});
  check.finite_and_not_negative("eps", weights.eps);
  return shape[1];
}

void check_index_cache(Check& check, const IndexCache& cache, const KeyWeights& weights) {
  const std::int64_t pool_size = weights.ape.shape[0], width = weights.ape.shape[1];
  const Argument keys = check.output("keys", cache.keys).floating();
  require_pages(keys, cache.keys, "[pages, page_size, 2 D]");
  const std::int64_t pages = cache.keys.shape[0], page_size = cache.keys.shape[1];
  keys.shape({pages, page_size, 2 * width});
  if (page_size % pool_size != 0) {
    keys.fail("page size", "a multiple of the pool size, " + std::to_string(pool_size),
              std::to_string(page_size));
  }
  check.output("pools", cache.pools)
      .dtype({cache.keys.dtype})
      .shape({pages, page_size / pool_size, width});
}

void index_write(const TensorView& key, const TensorView& gate, const KeyWeights& weights,
                 const IndexCache& cache, const Tokens& tokens, Stream stream) {
  Check check("index_write");
  const Argument keys = check.input("key", key).floating();
  keys.rank(2, "[T, D]");
  const std::int64_t width = check_key_weights(check, weights, key.dtype);
  keys.shape({key.shape[0], width});
  check.input("gate", gate).like(key);
  check_tokens(check, tokens, key.shape[0]);
  check_index_cache(check, cache, weights);

  IndexWriteParams p{
      .page_table = check_page_table(check, tokens, cache.keys.shape[0], cache.keys.shape[1]),
      .key = matrix_of(key),
      .gate = matrix_of(gate),
      .ape = matrix_of(weights.ape),
      .norm_weight = first_row(weights.norm_weight),
      .norm_bias = first_row(weights.norm_bias),
      .keys = PagedRows::of(cache.keys),
      .pools = PagedRows::of(cache.pools),
      .pool_size = FastDivmod(weights.ape.shape[0]),
      .width = width,
      .eps = weights.eps};
  if (key.numel() == 0) return;
  if (key.device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { index_write_cpu<kIsa>(p); });
  const gpu::Queue queue(key.device, stream);
  if constexpr (gpu::kBuilt) {
    p.page_table.faults = {check, queue.fault_record()};
    index_write_cuda(p, queue);
  }
}

void index_scores(const TensorView& q, const TensorView& weights, const TensorView& pools,
                  std::int64_t pool_size, const Tokens& tokens, float scale, const TensorView& out,
                  ScoreExtent extent, Stream stream) {
  Check check("index_scores");
  check.input("q", q).floating().rank(3, "[T, heads, D]");
  const std::int64_t count = q.shape[0], heads = q.shape[1], width = q.shape[2];
  check.input("weights", weights).dtype({q.dtype, DType::kFloat32}).shape({count, heads});
  const Argument cache = check.input("pools", pools).dtype({q.dtype});
  require_pages(cache, pools, "[pages, pools in a page, D]");
  cache.shape({pools.shape[0], pools.shape[1], width});
  if (pool_size < 1 || pool_size > kMaxPoolSize) {
    check.fail("pool_size", "from 1 to 64", std::to_string(pool_size));
  }
  check.finite("scale", scale);
  check_tokens(check, tokens, count);
  const PageTable page_table =
      check_page_table(check, tokens, pools.shape[0], pools.shape[1] * pool_size);
  const std::int64_t columns = page_table.capacity / pool_size;
  check.output("out", out).dtype({DType::kFloat32}).shape({count, columns});

  IndexScoresParams p{.page_table = page_table,
                      .q = unmerged_rows(q),
                      .weights = matrix_of(weights),
                      .out = matrix_of(out),
                      .pools = PagedRows::of(pools),
                      .pool_size = FastDivmod(pool_size),
                      .heads = heads,
                      .width = width,
                      .columns = static_cast<std::uint32_t>(columns),
                      .scale = scale,
                      .extent = extent};
  if (out.numel() == 0) return;
  if (q.device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { index_scores_cpu<kIsa>(p); });
  const gpu::Queue queue(q.device, stream);
  if constexpr (gpu::kBuilt) {
    p.page_table.faults = {check, queue.fault_record()};
    index_scores_cuda(p, queue);
  }
}

void index_scores(const TensorView& q, const TensorView& weights, const TensorView& pools,
                  std::int64_t pool_size, const Tokens& tokens, float scale, const TensorView& out,
                  Stream stream) {
  index_scores(q, weights, pools, pool_size, tokens, scale, out, {}, stream);
}

}  // namespace spotweld::dsa
