// Plans an attention call's scratch on a GPU, and picks its kernels:
//
//   sm80/decode.cu    sequences of up to 16 queries, on every GPU
//   sm90/prefill.cu   longer sequences on Hopper, after sm90/widen_cache.cu for an FP8 cache
//   fp8/prefill.cu    the same in 8 bits, if the caller allows it
//   sm80/prefill.cu   longer sequences on other GPUs
//   simt.cu           float32, and whatever else the tensor-core kernels do not take
//
// The host does not know the lengths of packed sequences, so it launches both a prefill and the
// decode kernel, and each skips the other's sequences.
#include "attention/attention_cuda.hpp"

#include <algorithm>
#include <bit>

#include "attention/attention_kernels.hpp"
#include "attention/fp8/layout.hpp"
#include "gpu/rows/team.hpp"

namespace spotweld::fmha {
namespace {

using gpu::kPackBytes;

bool has_tensor_core_shape(const Params& p) {
  const int pack = kPackBytes / size_of(p.kv.k.first.dtype);
  return p.q.first.dtype != DType::kFloat32 && std::max(p.qk_dim, p.v_dim) <= 256 &&
         p.qk_dim % pack == 0 && p.v_dim % pack == 0;
}

bool suits_tensor_cores(const Params& p) {
  return has_tensor_core_shape(p) && p.q.aligned_to(kPackBytes) && p.out.aligned_to(kPackBytes) &&
         p.kv.k.aligned_to(kPackBytes) && p.kv.v.aligned_to(kPackBytes);
}

bool may_prefill(const Params& p) { return p.max_queries > kMaxDecodeQueries; }
bool may_decode(const Params& p) { return p.cu_seqlens_q || !may_prefill(p); }

/// The period depends on the number of KV heads alone, because it decides the order of a row's
/// sums. It lets one long sequence occupy every CTA.
SplitKv plan_split_kv(const Params& p, Scratch& scratch) {
  constexpr unsigned kMaxCtas = 256;
  SplitKv plan;
  with_head_dims(p, [&]<int kQkDim, int kVDim> {
    plan.run_keys = decode_run_keys(kQkDim * size_of(p.kv.k.first.dtype));
    plan.period = std::clamp(static_cast<int>(std::bit_floor(kMaxCtas / p.kv_heads)), 4, 64);
    plan.splits = std::clamp(ceil_div(p.max_keys, plan.run_keys), 1, plan.period);
    const std::int64_t rows =
        std::int64_t{std::min(p.max_queries, kMaxDecodeQueries)} * p.group.divisor();
    const std::int64_t tiles = ceil_div(rows, SplitKv::kTileRows) * p.num_sequences;
    plan.max_ranges =
        static_cast<int>(std::clamp<std::int64_t>(kMaxCtas / p.kv_heads, 1, tiles * plan.splits));
    plan.rows = static_cast<int>(std::min<std::int64_t>(rows, SplitKv::kTileRows));
    if (plan.splits == 1) return;
    const auto take = [&](int floats) {
      return scratch
          .take(DType::kFloat32, {plan.max_ranges, p.kv_heads, plan.rows, plan.splits, floats})
          .data;
    };
    plan.partial_out = static_cast<float*>(take(kVDim));
    plan.partial_stats = static_cast<RowStats*>(take(2));
  });
  return plan;
}

Fp8Operands plan_fp8(const Params& p, Scratch& scratch) {
  Fp8Operands plan;
  with_fp8_layout(p, [&]<class Layout> {
    const std::int64_t outer = p.cu_seqlens_q ? 1 : p.num_sequences;
    const auto take_rows = [&](DType dtype, int width) {
      return unmerged_rows(scratch.take(dtype, {outer, p.max_queries, p.heads(), width}));
    };
    plan.q = take_rows(DType::kUInt8, Layout::kQkDim);
    plan.q_terms = take_rows(DType::kFloat32, 2);
    plan.key_means = static_cast<float*>(
        scratch.take(DType::kFloat32, {p.num_sequences, p.kv_heads, Layout::kQkDim}).data);
    plan.largest_scales =
        static_cast<unsigned*>(scratch.take(DType::kInt32, {p.num_sequences, p.kv_heads, 2}).data);
    plan.tiles_per_head = Layout::tiles_per_head(p);
    plan.kv_tiles = static_cast<std::byte*>(
        scratch.take(DType::kUInt8, {p.kv_heads, plan.tiles_per_head, Layout::kPairBytes}).data);
  });
  return plan;
}

/// A block table usually has room for far more keys than its sequences have. So the scratch is
/// capped, at a fixed size or at two keys for each query, whichever is more.
WidenedCache plan_widened_cache(const Params& p, Scratch& scratch) {
  constexpr std::int64_t kFixedBytes = 128 << 20;
  WidenedCache plan;
  with_head_dims(p, [&]<int kQkDim, int kVDim> {
    constexpr std::int64_t kKeys = sm90_tile_keys(kQkDim),
                           kPairBytes = kKeys * (kQkDim + kVDim) * 2;
    const std::int64_t in_table = (p.num_sequences - 1) * std::int64_t{ceil_div(p.max_keys, kKeys)};
    const std::int64_t cap =
        std::max(kFixedBytes / kPairBytes / p.kv_heads, p.max_queries / (kKeys / 2));
    plan.capacity = static_cast<int>(std::min(in_table, cap));
    plan.origins = static_cast<int*>(scratch.take(DType::kInt32, {p.num_sequences}).data);
    plan.tiles = static_cast<std::byte*>(
        scratch.take(DType::kUInt8, {p.kv_heads, plan.capacity, kPairBytes}).data);
  });
  return plan;
}

}  // namespace

Workspace plan_workspace(const Params& p, AttentionPrecision precision, Scratch& scratch) {
  Workspace workspace;
  if (!has_tensor_core_shape(p)) return workspace;
  if (may_prefill(p)) {
    if (precision == AttentionPrecision::kFp8 && p.max_keys > 0)
      workspace.fp8 = plan_fp8(p, scratch);
    if (p.kv.k.first.dtype == DType::kFloat8E4M3)
      workspace.widened = plan_widened_cache(p, scratch);
    workspace.work_counter = static_cast<unsigned*>(scratch.take(DType::kInt32, {1}).data);
  }
  if (may_decode(p)) workspace.split_kv = plan_split_kv(p, scratch);
  return workspace;
}

bool can_quantize_heads(const Params& p) {
  if (!suits_tensor_cores(p) || may_prefill(p) || p.v_dim != QuantizedHeads::kWidth) return false;
  bool is_padded = false;  // Wide keys take a kernel for wider values.
  with_head_dims(p, [&]<int, int kVDim> { is_padded = kVDim != p.v_dim; });
  return !is_padded;
}

void attention_cuda(const Params& p, const Workspace& workspace, const QuantizedHeads& quantized,
                    const gpu::Queue& queue) {
  if (!suits_tensor_cores(p)) return attention_simt(p, queue);
  if (may_decode(p)) decode_sm80(p, workspace.split_kv, quantized, queue);
  if (!may_prefill(p)) return;
  if (!queue.has_wgmma()) return prefill_sm80(p, queue);
  if (workspace.widened.capacity > 0) widen_cache(p, workspace.widened, queue);
  if (!workspace.fp8.q) return prefill_sm90(p, workspace.widened, workspace.work_counter, queue);
  quantize_operands(p, workspace.fp8, queue);
  prefill_fp8(p, workspace.fp8, workspace.work_counter, queue);
}

}  // namespace spotweld::fmha
