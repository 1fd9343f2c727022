// The entry point of sparse_attention. It validates, plans the split-KV, and picks a kernel:
//
//   sparse_mla_sm90.cu   16-bit queries with more than 32 heads, on Hopper
//   sparse_mla_sm80.cu   16-bit queries with fewer heads, or on other GPUs
//   sparse_mla_simt.cu   float32, and whatever else the tensor-core kernels do not take
//
// sparse_mla_params.hpp gives the formula.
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
/// A prefill is split until tokens * groups of 32 heads * splits reaches about this number.
constexpr std::int64_t kTargetSplits = 256;

void check_shapes(const TensorView& q, const TensorView& indices) {
  Argument(kOperator, "q", &q).rank(3, "[T, heads, D]");
  Argument(kOperator, "indices", &indices).rank(2, "[T, K]");
  // A grid must have fewer than 2^31 CTAs. The shapes in a scratch query have no memory behind them
  // and may be absurd, so the product is taken in floating point.
  constexpr double kMaxRows = 0x1p31 - 1;
  const auto [tokens, heads, width, top_k] =
      std::array{q.shape[0], q.shape[1], q.shape[2], indices.shape[1]};
  const double num_splits = std::ceil(static_cast<double>(top_k) / KvSplits::kMaxKeys);
  if (std::min({tokens, heads, width, top_k}) < 0 ||
      static_cast<double>(tokens) * static_cast<double>(heads) * std::max(num_splits, 1.0) >
          kMaxRows) {
    Check(kOperator).fail("q and indices shapes",
                          "free of negative sizes, with fewer than 2^31 rows",
                          to_string(q.shape) + " and " + to_string(indices.shape));
  }
}

/// Chooses the KV splits for `tokens` tokens shaped like those of `q`, and takes the buffers for
/// their partial results from `scratch`.
void plan_splits(const TensorView& q, std::int64_t tokens, std::int64_t top_k, Scratch& scratch,
                 SparseMlaParams& p) {
  const std::int64_t heads = q.shape[1], width = q.shape[2];
  if (q.device.is_cpu() || q.numel() == 0 || !suits_tensor_cores(q.dtype, width)) return;
  p.splits = KvSplits::of(tokens, heads, top_k);
  if (p.splits.count == 1) return;
  p.partial_out = scratch.take(DType::kFloat16, {tokens, heads, p.splits.count, width}).data;
  p.partial_stats = scratch.take(DType::kFloat32, {tokens, heads, p.splits.count, 2}).data;
}

[[maybe_unused]] bool suits_mma(const SparseMlaParams& p) {
  constexpr int kPackBytes = 16;
  return p.splits.keys_each > 0 && p.cache.layout != EntryLayout::kTiled &&
         p.q.aligned_to(kPackBytes) && p.out.aligned_to(kPackBytes) &&
         p.entries.rows.aligned_to(kPackBytes);
}

/// The choice of kernel ignores the number of tokens, so that a token's bits do not depend on it.
void attend_on_gpu([[maybe_unused]] const Check& check, [[maybe_unused]] SparseMlaParams& p,
                   [[maybe_unused]] const gpu::Queue& queue) {
  if constexpr (gpu::kBuilt) {
    p.page_table.faults = {check, queue.fault_record()};
    if (!suits_mma(p)) return sparse_mla_simt(p, queue);
    const bool fills_wgmma = queue.has_wgmma() && p.heads > 32;
    (fills_wgmma ? sparse_mla_sm90 : sparse_mla_sm80)(p, queue);
    if (p.splits.count > 1) merge_splits(p, queue);
  }
}

}  // namespace

KvSplits KvSplits::of(std::int64_t tokens, std::int64_t heads, std::int64_t top_k) {
  const std::int64_t wanted_splits = ceil_div(kTargetSplits, tokens * ceil_div(heads, 32));
  const std::int64_t keys_each =
      tokens <= kMaxSkinnyRows
          ? kTileKeys
          : std::clamp<std::int64_t>(round_up(ceil_div(top_k, wanted_splits), kTileKeys), kTileKeys,
                                     kMaxKeys);
  return {static_cast<int>(keys_each), std::max<std::int64_t>(ceil_div(top_k, keys_each), 1)};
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
  SparseMlaParams p;
  const auto bytes_for = [&](std::int64_t tokens) {
    Scratch scratch(q.device);
    plan_splits(q, tokens, indices.shape[1], scratch, p);
    return scratch.bytes();
  };
  // The result must also cover smaller calls, which have more splits for each token and so may need
  // more scratch in all.
  std::int64_t most = bytes_for(q.shape[0]);
  for (std::int64_t fewer = kMaxSkinnyRows; fewer < std::min(q.shape[0], kTargetSplits); ++fewer) {
    most = std::max(most, bytes_for(fewer));
  }
  return most;
}

void sparse_attention(const TensorView& q, const LatentCache& cache, const TensorView& indices,
                      const Tokens& tokens, float scale, const TensorView& out,
                      const TensorView& scratch, const gpu::WeightPrefetch& weight_prefetch,
                      Stream stream) {
  Check check(kOperator);
  check.input("q", q, Check::Access::kReadOrReplace).floating();
  const Argument index_argument =
      check.input("indices", indices).dtype({DType::kInt32, DType::kInt64});
  check_shapes(q, indices);
  index_argument.shape({q.shape[0], indices.shape[1]});
  SparseMlaParams p;
  p.cache = check_attended_cache(check, cache, q.shape[2], Check::Access::kRead);
  check_tokens(check, tokens, q.shape[0]);
  check.finite("scale", scale);
  check.output("out", out).like(q);
  check_scratch(check, scratch, sparse_attention_scratch_bytes(q, indices));

  p.page_table = check_page_table(check, tokens, cache.entries.shape[0], cache.entries.shape[1]);
  p.q = unmerged_rows(q);
  p.out = unmerged_rows(out);
  p.indices = matrix_of(indices);
  p.entries = PagedRows::of(cache.entries);
  p.heads = q.shape[1];
  p.top_k = indices.shape[1];
  p.scale = scale;
  p.weight_prefetch = weight_prefetch;
  Scratch allocator(q.device, scratch.data);
  plan_splits(q, q.shape[0], p.top_k, allocator, p);
  if (q.numel() == 0) return;
  if (q.device.is_cpu()) {
    return simd::dispatch([&]<simd::Isa kIsa> { sparse_mla_cpu<kIsa>(p); });
  }
  attend_on_gpu(check, p, gpu::Queue(q.device, stream));
}

void sparse_attention(const TensorView& q, const LatentCache& cache, const TensorView& indices,
                      const Tokens& tokens, float scale, const TensorView& out,
                      const TensorView& scratch, Stream stream) {
  sparse_attention(q, cache, indices, tokens, scale, out, scratch, {}, stream);
}

}  // namespace spotweld::dsa
