#include "dsa/attention.hpp"

#include <algorithm>
#include <string>

#include "core/scratch.hpp"
#include "dsa/attention_params.hpp"

namespace spotweld::dsa {
namespace {

constexpr std::string_view kOperator = "sparse_attention";

void require_ranks(const TensorView& q, const TensorView& indices) {
  require_rank({kOperator, "q", &q}, q, 3, "[T, heads, D]");
  require_rank({kOperator, "indices", &indices}, indices, 2, "[T, K]");
}

/// Fills in the split and its buffers.
void plan(const TensorView& q, const TensorView& indices, Scratch& scratch, AttentionParams& p) {
  const std::int64_t tokens = q.shape[0], heads = q.shape[1], width = q.shape[2];
  if (q.device.is_cpu() || q.numel() == 0 || !suits_tensor_cores(q.dtype, width)) return;
  p.split = KeySplit::of(tokens, heads, indices.shape[1]);
  if (p.split.parts == 1) return;
  p.partial_outputs = scratch.take(DType::kFloat16, {tokens, heads, p.split.parts, width}).data;
  p.partial_masses = scratch.take(DType::kFloat32, {tokens, heads, p.split.parts, 2}).data;
}

void run_on_gpu(const AttentionParams& p, const gpu::Queue& queue) {
  constexpr int kPackBytes = 16;
  const bool regular = p.split.keys > 0 && p.cache.layout != EntryLayout::kTiled &&
                       p.q.aligned_to(kPackBytes) && p.out.aligned_to(kPackBytes) &&
                       p.entries.rows.aligned_to(kPackBytes);
  if constexpr (gpu::kBuilt) {
    regular ? sparse_attention_mma(p, queue) : sparse_attention_scalar(p, queue);
  }
}

}  // namespace

KeySplit KeySplit::of(std::int64_t tokens, std::int64_t heads, std::int64_t keys) {
  constexpr std::int64_t kMinKeys = 4 * kTileKeys, kEnoughBlocks = 256, kBlockHeads = 32;
  const std::int64_t wanted = ceil_div(kEnoughBlocks, tokens * ceil_div(heads, kBlockHeads));
  const std::int64_t each =
      tokens <= kMaxSkinnyRows
          ? kMinKeys
          : std::clamp<std::int64_t>(round_up(ceil_div(keys, wanted), kTileKeys), kMinKeys,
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
  require_ranks(q, indices);
  Scratch scratch(q.device);
  AttentionParams p;
  plan(q, indices, scratch, p);
  return scratch.bytes();
}

void sparse_attention(const TensorView& q, const LatentCache& cache, const TensorView& indices,
                      const Tokens& tokens, float scale, const TensorView& out,
                      const TensorView& scratch, Stream stream) {
  Check check(kOperator);
  check.input("q", q, Check::Access::kReadOrReplace).floating();
  const Argument lists = check.input("indices", indices).dtype({DType::kInt32, DType::kInt64});
  require_ranks(q, indices);
  lists.shape({q.shape[0], indices.shape[1]});
  AttentionParams p;
  p.cache = check_attended_cache(check, cache, q.shape[2], Check::Access::kRead);
  check_tokens(check, tokens, q.shape[0]);
  check.finite("scale", scale);
  check.output("out", out).like(q);
  check_scratch(check, scratch, sparse_attention_scratch_bytes(q, indices));

  p.tokens = page_tokens(check, tokens, cache.entries.shape[0], cache.entries.shape[1], stream);
  p.q = unmerged_rows(q);
  p.out = unmerged_rows(out);
  p.indices = matrix_of(indices);
  p.entries = PagedRows::of(cache.entries);
  p.heads = q.shape[1];
  p.keys = indices.shape[1];
  p.scale = scale;
  Scratch memory(q.device, scratch.data);
  plan(q, indices, memory, p);
  if (q.numel() == 0) return;
  if (!q.device.is_cpu()) return run_on_gpu(p, gpu::Queue(q.device, stream));
  simd::dispatch([&]<simd::Isa kIsa> { sparse_attention_cpu<kIsa>(p); });
}

}  // namespace spotweld::dsa
