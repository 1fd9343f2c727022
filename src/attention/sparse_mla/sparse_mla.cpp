#include "attention/sparse_mla/sparse_mla.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "attention/sparse_mla/sparse_mla_params.hpp"
#include "core/scratch.hpp"
#include "spotweld/gemm.hpp"

namespace spotweld::dsa {
namespace {

constexpr std::string_view kOperator = "sparse_attention";
/// Keys are split until there are about so many parts, counting each 32 heads apart.
constexpr std::int64_t kEnoughParts = 256;

void check_shapes(const TensorView& q, const TensorView& indices) {
  require_rank({kOperator, "q", &q}, q, 3, "[T, heads, D]");
  require_rank({kOperator, "indices", &indices}, indices, 2, "[T, K]");
  // A grid has fewer than 2^31 blocks, and a size query has no memory to vouch for its shapes.
  constexpr double kMaxRows = 0x1p31 - 1;
  const auto [tokens, heads, width, keys] =
      std::array{q.shape[0], q.shape[1], q.shape[2], indices.shape[1]};
  const double parts = std::ceil(static_cast<double>(keys) / KeySplit::kMaxKeys);
  if (std::min({tokens, heads, width, keys}) < 0 ||
      static_cast<double>(tokens) * static_cast<double>(heads) * std::max(parts, 1.0) > kMaxRows) {
    Check(kOperator).fail("q and indices shapes",
                          "free of negative sizes, with fewer than 2^31 rows",
                          to_string(q.shape) + " and " + to_string(indices.shape));
  }
}

/// Fills in the split and its buffers, for so many tokens of `q`.
void plan(const TensorView& q, std::int64_t tokens, std::int64_t keys, Scratch& scratch,
          AttentionParams& p) {
  const std::int64_t heads = q.shape[1], width = q.shape[2];
  if (q.device.is_cpu() || q.numel() == 0 || !suits_tensor_cores(q.dtype, width)) return;
  p.split = KeySplit::of(tokens, heads, keys);
  if (p.split.parts == 1) return;
  p.partial_outputs = scratch.take(DType::kFloat16, {tokens, heads, p.split.parts, width}).data;
  p.partial_masses = scratch.take(DType::kFloat32, {tokens, heads, p.split.parts, 2}).data;
}

[[maybe_unused]] bool suits_mma(const AttentionParams& p) {
  constexpr int kPackBytes = 16;
  return p.split.keys > 0 && p.cache.layout != EntryLayout::kTiled && p.q.aligned_to(kPackBytes) &&
         p.out.aligned_to(kPackBytes) && p.entries.rows.aligned_to(kPackBytes);
}

/// The count of tokens has no say in the choice, so that a token's bits do not depend on it.
void attend_on_gpu([[maybe_unused]] const Check& check, [[maybe_unused]] AttentionParams& p,
                   [[maybe_unused]] const gpu::Queue& queue) {
  if constexpr (gpu::kBuilt) {
    p.tokens.faults = {check, queue.fault_record()};
    if (!suits_mma(p)) return sparse_attention_scalar(p, queue);
    const bool fills_wgmma = queue.has_wgmma() && p.heads > 32;
    (fills_wgmma ? sparse_attention_hopper : sparse_attention_mma)(p, queue);
    if (p.split.parts > 1) merge_parts(p, queue);
  }
}

}  // namespace

KeySplit KeySplit::of(std::int64_t tokens, std::int64_t heads, std::int64_t keys) {
  const std::int64_t wanted = ceil_div(kEnoughParts, tokens * ceil_div(heads, 32));
  const std::int64_t each =
      tokens <= kMaxSkinnyRows
          ? kTileKeys
          : std::clamp<std::int64_t>(round_up(ceil_div(keys, wanted), kTileKeys), kTileKeys,
                                     kMaxKeys);
  return {static_cast<int>(each), std::max<std::int64_t>(ceil_div(keys, each), 1)};
}

PagedCache check_attended_cache(Check& check, const LatentCache& cache, std::int64_t width,
                                Check::Access access) {
  if (width > kMaxLatentWidth) check.fail("latent width", "at most 1024", std::to_string(width));
  const PagedCache paged = check_cache(check, cache, width, access);
  if (cache.entries.rank() != 3 || cache.entries.shape[1] == 0) {
    check.fail("cache shape", "[pages, page_size, entry bytes], with pages that are not empty",
               to_string(cache.entries.shape));
  }
  return paged;
}

std::int64_t sparse_attention_scratch_bytes(const TensorView& q, const TensorView& indices) {
  check_shapes(q, indices);
  AttentionParams p;
  const auto bytes_for = [&](std::int64_t tokens) {
    Scratch scratch(q.device);
    plan(q, tokens, indices.shape[1], scratch, p);
    return scratch.bytes();
  };
  // Fewer tokens have more parts each, and may need more in all.
  std::int64_t most = bytes_for(q.shape[0]);
  for (std::int64_t fewer = kMaxSkinnyRows; fewer < std::min(q.shape[0], kEnoughParts); ++fewer) {
    most = std::max(most, bytes_for(fewer));
  }
  return most;
}

void sparse_attention(const TensorView& q, const LatentCache& cache, const TensorView& indices,
                      const Tokens& tokens, float scale, const TensorView& out,
                      const TensorView& scratch, const gpu::WeightPrefetch& ahead, Stream stream) {
  Check check(kOperator);
  check.input("q", q, Check::Access::kReadOrReplace).floating();
  const Argument lists = check.input("indices", indices).dtype({DType::kInt32, DType::kInt64});
  check_shapes(q, indices);
  lists.shape({q.shape[0], indices.shape[1]});
  AttentionParams p;
  p.cache = check_attended_cache(check, cache, q.shape[2], Check::Access::kRead);
  check_tokens(check, tokens, q.shape[0]);
  check.finite("scale", scale);
  check.output("out", out).like(q);
  check_scratch(check, scratch, sparse_attention_scratch_bytes(q, indices));

  p.tokens = page_tokens(check, tokens, cache.entries.shape[0], cache.entries.shape[1]);
  p.q = unmerged_rows(q);
  p.out = unmerged_rows(out);
  p.indices = matrix_of(indices);
  p.entries = PagedRows::of(cache.entries);
  p.heads = q.shape[1];
  p.keys = indices.shape[1];
  p.scale = scale;
  p.ahead = ahead;
  Scratch memory(q.device, scratch.data);
  plan(q, q.shape[0], p.keys, memory, p);
  if (q.numel() == 0) return;
  if (q.device.is_cpu()) {
    return simd::dispatch([&]<simd::Isa kIsa> { sparse_attention_cpu<kIsa>(p); });
  }
  attend_on_gpu(check, p, gpu::Queue(q.device, stream));
}

void sparse_attention(const TensorView& q, const LatentCache& cache, const TensorView& indices,
                      const Tokens& tokens, float scale, const TensorView& out,
                      const TensorView& scratch, Stream stream) {
  sparse_attention(q, cache, indices, tokens, scale, out, scratch, {}, stream);
}

}  // namespace spotweld::dsa
