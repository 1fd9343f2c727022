#include "spotweld/attention.hpp"

#include "bindings/ffi/export.hpp"
#include "bindings/ffi/kv_cache.hpp"

namespace spotweld::ffi {

AttentionOptions attention_options(OptionalIn<"sinks"> sinks, Bool<"causal"> causal,
                                   OptionalFloat<"scale"> scale, Int<"window_left"> window_left,
                                   Int<"window_right"> window_right,
                                   OptionalFloat<"softcap"> softcap) {
  return {causal, scale, window_left, window_right, softcap, sinks};
}

AttentionResult attention_result(Result out, OptionalOut<"lse", "float32"> lse) {
  return {out, lse};
}

AttentionSequences attention_sequences(OptionalIn<"cu_seqlens_q", kIndices> cu_seqlens_q,
                                       OptionalIn<"cu_seqlens_k", kIndices> cu_seqlens_k,
                                       OptionalIn<"key_lengths", kIndices> key_lengths,
                                       OptionalIn<"key_starts", kIndices> key_starts) {
  return {cu_seqlens_q, cu_seqlens_k, key_lengths, key_starts};
}

PagedSequences paged_sequences(In<"block_table", kIndices> block_table,
                               In<"seq_lens", kIndices> seq_lens,
                               OptionalIn<"cu_seqlens_q", kIndices> cu_seqlens_q) {
  return {block_table, seq_lens, cu_seqlens_q};
}

std::int64_t attention(In<"q"> q, In<"k"> k, In<"v"> v, Composite<attention_sequences> sequences,
                       Composite<attention_options> options,
                       Enum<"precision", AttentionPrecision> precision,
                       Composite<attention_result> result, CurrentStream stream,
                       ScratchOrQuery scratch) {
  if (!scratch) return attention_scratch_bytes(q, k, v, sequences, precision, result);
  spotweld::attention(q, k, v, sequences, options, precision, result, *scratch, stream);
  return 0;
}
SPOTWELD_FFI_OPERATOR(attention)

std::int64_t paged_attention(In<"q"> q, KvCacheIn cache, Composite<paged_sequences> sequences,
                             Composite<attention_options> options,
                             Composite<attention_result> result, CurrentStream stream,
                             ScratchOrQuery scratch) {
  if (!scratch) return paged_attention_scratch_bytes(q, cache, sequences, result);
  spotweld::paged_attention(q, cache, sequences, options, result, *scratch, stream);
  return 0;
}
SPOTWELD_FFI_OPERATOR(paged_attention)

void merge_attention(In<"out_a"> out_a, In<"lse_a", "float32"> lse_a, In<"out_b"> out_b,
                     In<"lse_b", "float32"> lse_b, Out<"out"> out, Out<"lse", "float32"> lse,
                     CurrentStream stream) {
  spotweld::merge_attention({out_a, lse_a}, {out_b, lse_b}, {out, lse}, stream);
}
SPOTWELD_FFI_OPERATOR(merge_attention)

}  // namespace spotweld::ffi
