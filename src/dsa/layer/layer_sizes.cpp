// Validation of a DSA layer's weights, and the size and layout of its scratch.
#include "dsa/layer/layer_sizes.hpp"

#include <algorithm>
#include <string>

#include "attention/sparse_mla/sparse_mla_params.hpp"
#include "dsa/indexer/indexer.hpp"
#include "dsa/top_k/select.hpp"
#include "gemm/gemm_params.hpp"

namespace spotweld::dsa {

/// The budget of index scores for one chunk. The scores are the only scratch that grows with the
/// context, so a long context gets smaller chunks.
constexpr std::int64_t kMaxScores = 32 << 20;

LayerSizes LayerSizes::of(Check& check, const LayerWeights& w) {
  const DType dtype = w.in_proj.dtype;
  const Argument in_proj = check.input("in_proj", w.in_proj).floating();
  in_proj.rank(2, "[R + C + 2 D + I, hidden]");
  check.input("q_norm", w.q_norm).dtype({DType::kFloat32}).rank(1, "[R]");
  const Argument key_up = check.input("key_up", w.key_up).dtype({dtype});
  key_up.rank(3, "[heads, C, query width]");
  const Argument value_up = check.input("value_up", w.value_up).dtype({dtype});
  value_up.rank(3, "[heads, value width, C]");

  LayerSizes s{.dtype = dtype,
               .hidden = w.in_proj.shape[1],
               .q_rank = w.q_norm.shape[0],
               .latent_dim = w.key_up.shape[1],
               .heads = w.key_up.shape[0],
               .q_head_dim = w.key_up.shape[2],
               .v_head_dim = w.value_up.shape[1],
               .index_heads = 0,
               .index_head_dim = check_key_weights(check, w.key, DType::kFloat32),
               .selection = {w.top_k, w.key.ape.shape[0], w.selects_tail}};
  const std::int64_t other_rows = s.q_rank + s.latent_dim + 2 * s.index_head_dim;
  s.index_heads = w.in_proj.shape[0] - other_rows;
  if (s.index_heads < 1) {
    in_proj.fail("rows", "more than R + C + 2 D, " + std::to_string(other_rows),
                 std::to_string(w.in_proj.shape[0]));
  }
  if (w.key_up.numel() == 0 || s.latent_dim > kMaxLatentWidth || s.heads > LinearBatch::kMaxCount) {
    key_up.fail("shape", "[1 to 65535 heads, C from 1 to 1024, a query width above 0]",
                to_string(w.key_up.shape));
  }
  if (s.index_head_dim == 0) check.fail("ape shape", "of a D above 0", to_string(w.key.ape.shape));
  value_up.shape({s.heads, s.v_head_dim, s.latent_dim});
  check.input("kv_norm", w.kv_norm).dtype({DType::kFloat32}).shape({s.latent_dim});
  check.input("q_proj", w.q_proj)
      .dtype({dtype})
      .shape({s.heads * s.q_head_dim + s.index_heads * s.index_head_dim, s.q_rank});
  check.input("out_proj", w.out_proj).dtype({dtype}).shape({s.hidden, s.heads * s.v_head_dim});
  check.finite_and_not_negative("eps", w.eps);
  check_selection(check, s.selection);
  return s;
}

std::int64_t LayerSizes::chunk_tokens(std::int64_t positions) const {
  const std::int64_t pools = std::max<std::int64_t>(positions / selection.pool_size, 1);
  return std::clamp<std::int64_t>(kMaxScores / pools, kMaxSkinnyRows, Layer::kChunkTokens);
}

Workspace LayerSizes::lay_out_workspace(Scratch& scratch, std::int64_t tokens,
                                        std::int64_t positions) const {
  Workspace w{
      .projected = scratch.take(DType::kFloat32,
                                {tokens, q_rank + latent_dim + 2 * index_head_dim + index_heads}),
      .slots = scratch.take(DType::kInt64, {tokens}),
      .q_latent = scratch.take(dtype, {tokens, q_rank}),
      .queries = scratch.take(dtype, {tokens, heads * q_head_dim + index_heads * index_head_dim}),
      .scores = scratch.take(DType::kFloat32, {tokens, positions / selection.pool_size}),
      .indices = scratch.take(DType::kInt32, {tokens, selection.width()}),
      .absorbed = scratch.take(dtype, {tokens, heads, latent_dim}),
      .values = scratch.take(dtype, {tokens, heads, v_head_dim}),
      .partials = {}};
  w.partials = scratch.take(DType::kUInt8, {sparse_attention_scratch_bytes(w.absorbed, w.indices)});
  return w;
}

std::int64_t LayerSizes::scratch_bytes(Device device, std::int64_t tokens,
                                       std::int64_t positions) const {
  // The result must also cover a smaller page table, whose chunks are larger. So the scores are
  // bounded separately, and everything else is sized for the largest chunk.
  const std::int64_t max_tokens = std::min(tokens, Layer::kChunkTokens);
  const std::int64_t pools = positions / selection.pool_size;
  Scratch scratch(device);
  lay_out_workspace(scratch, max_tokens, 0);
  scratch.take(DType::kFloat32,
               {std::min(max_tokens * pools, std::max(kMaxScores, kMaxSkinnyRows * pools))});
  return scratch.bytes();
}

}  // namespace spotweld::dsa
