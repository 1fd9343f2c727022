// The entry points of attention and paged_attention. Both validate their arguments, and describe
// the call with the same Params.
#include "spotweld/attention.hpp"

#include <algorithm>
#include <cmath>

#include "attention/attention_cuda.hpp"
#include "core/views.hpp"
#include "quant/encoded_rows.hpp"

namespace spotweld {
namespace {

using fmha::kTokenLimit;
using fmha::Params;

constexpr std::string_view kAttention = "attention", kPagedAttention = "paged_attention";

/// The shapes in a scratch query have no memory behind them and may be absurd, so this multiplies
/// in floating point.
void check_head_count(const Argument& argument, const TensorView& tensor) {
  double heads = 1;
  for (int axis = 0; axis < tensor.rank() - 1; ++axis) {
    heads *= static_cast<double>(std::max<std::int64_t>(tensor.shape[axis], 1));
  }
  if (heads >= kTokenLimit || std::ranges::min(tensor.shape) < 0) {
    argument.fail("shape", "that of fewer than 2^30 heads over all its tokens",
                  to_string(tensor.shape));
  }
}

/// Starts the Params of a call from the sizes of its heads.
Params describe_heads(std::string_view op, const TensorView& q, const TensorView& k,
                      const TensorView& v, std::string_view k_name, std::string_view v_name) {
  const Argument queries(op, "q", &q), keys(op, k_name, &k), values(op, v_name, &v);
  check_head_count(queries, q);
  const std::int64_t heads = q.shape[-2], kv_heads = k.shape[-2];
  for (const auto& [argument, width] : {std::pair{queries, q.shape[-1]}, {values, v.shape[-1]}}) {
    if (width < 1 || width > fmha::kMaxHeadDim) {
      argument.fail("head size", "from 1 to 512", to_string(width));
    }
  }
  if (k.shape[-1] != q.shape[-1]) {
    keys.fail("head size", "that of q, " + to_string(q.shape[-1]), to_string(k.shape[-1]));
  }
  if (kv_heads < 1 || heads < kv_heads || heads % kv_heads != 0) {
    queries.fail("heads", "a multiple of the " + to_string(kv_heads) + " KV heads",
                 to_string(heads));
  }
  Params p;
  p.q.first.dtype = q.dtype;
  p.kv.k.first.dtype = k.dtype;
  p.kv_heads = static_cast<int>(kv_heads);
  p.group = FastDivmod(heads / kv_heads);
  p.qk_dim = static_cast<int>(q.shape[-1]);
  p.v_dim = static_cast<int>(v.shape[-1]);
  return p;
}

/// The number of sequences that `cu_seqlens_q` describes.
std::int64_t packed_sequences(std::string_view op, const TensorView& offsets) {
  if (offsets.rank() != 1 || offsets.shape[0] < 1 || offsets.shape[0] >= kTokenLimit) {
    Argument(op, "cu_seqlens_q", &offsets).fail("shape", "[B + 1]", to_string(offsets.shape));
  }
  return offsets.shape[0] - 1;
}

/// Checks the shapes of an attention() call, and returns Params with its sizes.
Params describe_call(const TensorView& q, const TensorView& k, const TensorView& v,
                     const AttentionSequences& sequences) {
  const bool is_packed = sequences.cu_seqlens_q.has_value();
  if (is_packed != sequences.cu_seqlens_k.has_value()) {
    Check(kAttention).fail("cu_seqlens_q and cu_seqlens_k", "given together", "only one");
  }
  const Argument queries(kAttention, "q", &q), keys(kAttention, "k", &k),
      values(kAttention, "v", &v);
  for (const Argument& argument : {queries, keys, values}) {
    argument.rank(is_packed ? 3 : 4, is_packed ? "[tokens, heads, D] with cu_seqlens"
                                               : "[B, tokens, heads, D] without cu_seqlens");
  }
  check_head_count(keys, k);
  Dims shape = k.shape;
  if (!is_packed) shape[0] = q.shape[0];
  keys.shape(shape);
  shape[-1] = v.shape[-1];
  values.shape(shape);

  Params p = describe_heads(kAttention, q, k, v, "k", "v");
  p.cu_seqlens_q = first_row(sequences.cu_seqlens_q);
  p.cu_seqlens_k = first_row(sequences.cu_seqlens_k);
  p.num_sequences = static_cast<int>(
      is_packed ? packed_sequences(kAttention, *sequences.cu_seqlens_q) + 1 : q.shape[0]);
  p.max_queries = static_cast<int>(q.shape[-3]);
  p.max_keys = static_cast<int>(k.shape[-3]);
  return p;
}

/// Checks the shapes of a paged_attention() call, and returns Params with its sizes.
Params describe_call(const TensorView& q, const KvCache& cache, const PagedSequences& sequences) {
  Argument(kPagedAttention, "q", &q).rank(3, "[tokens, heads, D]");
  check_kv_cache_shapes(kPagedAttention, cache);
  Params p = describe_heads(kPagedAttention, q, cache.k, cache.v, "k_cache", "v_cache");

  const auto& [table, lengths, offsets] = sequences;
  const std::int64_t batch = offsets ? packed_sequences(kPagedAttention, *offsets) : q.shape[0];
  Argument(kPagedAttention, "block_table", &table)
      .rank(2, "[B, pages of a sequence]")
      .shape({batch, table.shape[1]});
  Argument(kPagedAttention, "seq_lens", &lengths).shape({batch});
  p.cu_seqlens_q = first_row(offsets);
  p.num_sequences = static_cast<int>(offsets ? batch + 1 : batch);
  p.max_queries = static_cast<int>(offsets ? q.shape[0] : 1);
  const std::int64_t pages = std::clamp<std::int64_t>(table.shape[1], 0, kTokenLimit);
  p.max_keys = static_cast<int>(std::min<std::int64_t>(pages * cache.k.shape[1], kTokenLimit - 1));
  return p;
}

Row check_sequence_values(Check& check, std::string_view name,
                          const std::optional<TensorView>& tensor, std::int64_t count) {
  check.input(name, tensor).dtype({DType::kInt32, DType::kInt64}).shape({count});
  return first_row(tensor);
}

void check_options(Check& check, const AttentionOptions& options, Params& p) {
  const auto window = [&](std::int64_t size) {
    if (size < -1) check.fail("window", "at least -1 on each side", to_string(size));
    return size == -1 ? kTokenLimit : static_cast<int>(std::min<std::int64_t>(size, kTokenLimit));
  };
  p.window_left = window(options.window_left);
  p.window_right = window(options.window_right);
  if (options.causal) p.window_right = 0;
  p.scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(p.qk_dim)));
  check.finite_and_above("scale", p.scale, 0);
  if (options.softcap) check.finite_and_above("softcap", *options.softcap, 0);
  p.softcap = options.softcap.value_or(0);
  if (options.softcap) p.scale_over_softcap = p.scale / p.softcap;
  check.input("sinks", options.sinks).floating().shape({p.heads()});
  p.sinks = first_row(options.sinks);
}

/// The rows of a tensor of [..., heads, width], indexed by {head, token, sequence}. Without a B
/// dimension, the tokens are either packed or one for each sequence.
Rows head_rows(const TensorView& tensor, bool is_packed) {
  Rows rows = unmerged_rows(tensor);
  if (tensor.rank() == 3 && !is_packed) std::swap(rows.stride_bytes[1], rows.stride_bytes[2]);
  return rows;
}

/// Describes `out` as QuantizedHeads, or leaves those absent if it has another form.
[[maybe_unused]] fmha::QuantizedHeads as_quantized_heads(const QuantizedOutput& out,
                                                         bool is_packed) {
  constexpr int kWidth = fmha::QuantizedHeads::kWidth;
  const QuantizedView& tensor = out.tensor;
  const Scheme& scheme = tensor.scheme;
  if (scheme.dtype != DType::kFloat8E4M3 || scheme.block_rows != 1 ||
      scheme.block_columns != kWidth || out.static_scale) {
    return {};
  }
  const Rows codes = head_rows(with_split_rows(tensor.data, kWidth), is_packed);
  if (!codes.aligned_to(4)) return {};
  const Fp8Blocks blocks(scheme, tensor.data.shape);
  return {codes, head_rows(as_rows(tensor.scale), is_packed), blocks.rule, blocks.reciprocal};
}

/// A call's scratch.
struct Buffers {
  TensorView out;  ///< The caller's, or room for the result before it is quantized.
  fmha::Workspace workspace;
  std::int64_t bytes = 0;

  /// With no memory, it only counts the bytes.
  Buffers(const Params& p, const TensorView& q, [[maybe_unused]] AttentionPrecision precision,
          const AttentionResult& result, void* memory = nullptr) {
    Scratch scratch(q.device, memory);
    Dims shape = q.shape;
    shape[-1] = p.v_dim;
    const auto* plain = std::get_if<TensorView>(&result.out);
    out = plain != nullptr ? *plain : scratch.take(q.dtype, shape);
    if constexpr (gpu::kBuilt) {
      if (!q.device.is_cpu() && q.numel() > 0) workspace = plan_workspace(p, precision, scratch);
    }
    bytes = scratch.bytes();
  }
};

/// On the CPU the lengths and page ids can be read here, so a bad one throws before any write.
void check_sequences_on_cpu(const Check& check, Params& p) {
  Fault fault;
  p.faults = {check, &fault};
  p.report_faults(0, 1);
  for (int index = 0; index < p.num_sequences; ++index) {
    const fmha::Sequence sequence = p.sequence(index);
    const auto [begin, end] = p.visible(sequence);
    if (!p.block_table || sequence.queries == 0 || begin >= end) continue;
    for (auto page = p.kv.page_size(begin).quotient; page <= p.kv.page_size(end - 1).quotient;
         ++page) {
      p.faults.report(
          Fault::of_index(Fault::kPage, p.block_table[index].index_at(page), p.kv.num_pages));
    }
  }
  p.faults = {};
  raise_fault(check, fault);
}

/// Validates the outputs of a call whose inputs are in `p`, and runs it.
void attend(Check& check, Params& p, const TensorView& q, AttentionPrecision precision,
            const AttentionResult& result, const TensorView& scratch, Stream stream) {
  const Buffers buffers(p, q, precision, result, scratch.data);
  const auto* quantized = std::get_if<QuantizedOutput>(&result.out);
  Dims shape = q.shape;
  shape[-1] = p.v_dim;
  if (quantized != nullptr) {
    check_fused_quantizer_output(check, *quantized, with_joined_rows(buffers.out));
  } else {
    check.output("out", buffers.out).dtype({q.dtype}).shape(shape);
  }
  const Dims lse_shape(std::span(shape.begin(), shape.end() - 1));
  check.output("lse", result.lse).dtype({DType::kFloat32}).shape(lse_shape);
  check_scratch(check, scratch, buffers.bytes);

  const bool is_packed = p.cu_seqlens_q.present;
  p.q = head_rows(q, is_packed);
  p.out = head_rows(buffers.out, is_packed);
  if (result.lse) p.lse = head_rows(as_rows(*result.lse), is_packed);
  if (q.device.is_cpu()) {
    check_sequences_on_cpu(check, p);
    if (q.numel() > 0) simd::dispatch([&]<simd::Isa kIsa> { fmha::attention_cpu<kIsa>(p); });
  } else if (q.numel() > 0) {
    const gpu::Queue queue(q.device, stream);
    if constexpr (gpu::kBuilt) {
      p.faults = {check, queue.fault_record()};
      fmha::QuantizedHeads heads;
      if (quantized != nullptr && fmha::can_quantize_heads(p))
        heads = as_quantized_heads(*quantized, is_packed);
      fmha::attention_cuda(p, buffers.workspace, heads, queue);
      if (heads.codes) return;
    }
  }
  if (quantized != nullptr) quantize(with_joined_rows(buffers.out), *quantized, stream);
}

}  // namespace

std::int64_t attention_scratch_bytes(const TensorView& q, const TensorView& k, const TensorView& v,
                                     const AttentionSequences& sequences,
                                     AttentionPrecision precision, const AttentionResult& result) {
  return Buffers(describe_call(q, k, v, sequences), q, precision, result).bytes;
}

void attention(const TensorView& q, const TensorView& k, const TensorView& v,
               const AttentionSequences& sequences, const AttentionOptions& options,
               AttentionPrecision precision, const AttentionResult& result,
               const TensorView& scratch, Stream stream) {
  Check check(kAttention);
  check.input("q", q).floating();
  check.input("k", k).dtype({q.dtype});
  check.input("v", v).dtype({q.dtype});
  Params p = describe_call(q, k, v, sequences);
  const int batch = p.num_sequences - (p.cu_seqlens_q ? 1 : 0);
  check_sequence_values(check, "cu_seqlens_q", sequences.cu_seqlens_q, batch + 1);
  check_sequence_values(check, "cu_seqlens_k", sequences.cu_seqlens_k, batch + 1);
  p.key_lengths = check_sequence_values(check, "key_lengths", sequences.key_lengths, batch);
  p.key_starts = check_sequence_values(check, "key_starts", sequences.key_starts, batch);
  check_options(check, options, p);
  if (precision > AttentionPrecision::kFp8) {
    check.fail("precision", "full or FP8", to_string(static_cast<int>(precision)));
  }
  p.kv.k = unmerged_rows(k);
  p.kv.v = unmerged_rows(v);
  p.kv.num_pages = p.num_sequences;
  attend(check, p, q, precision, result, scratch, stream);
}

std::int64_t paged_attention_scratch_bytes(const TensorView& q, const KvCache& cache,
                                           const PagedSequences& sequences,
                                           const AttentionResult& result) {
  return Buffers(describe_call(q, cache, sequences), q, AttentionPrecision::kFull, result).bytes;
}

void paged_attention(const TensorView& q, const KvCache& cache, const PagedSequences& sequences,
                     const AttentionOptions& options, const AttentionResult& result,
                     const TensorView& scratch, Stream stream) {
  Check check(kPagedAttention);
  check.input("q", q).floating();
  Params p = describe_call(q, cache, sequences);
  p.kv = check_kv_cache(check, cache, q.dtype, Check::Access::kRead);
  check.input("block_table", sequences.block_table).dtype({DType::kInt32, DType::kInt64});
  check.input("seq_lens", sequences.seq_lens).dtype({DType::kInt32, DType::kInt64});
  check.input("cu_seqlens_q", sequences.cu_seqlens_q).dtype({DType::kInt32, DType::kInt64});
  check_options(check, options, p);
  p.block_table = matrix_of(sequences.block_table);
  p.key_lengths = first_row(sequences.seq_lens);
  attend(check, p, q, AttentionPrecision::kFull, result, scratch, stream);
}

}  // namespace spotweld
