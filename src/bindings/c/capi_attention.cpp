#include "bindings/c/capi_call.hpp"
#include "spotweld/attention.hpp"

using namespace spotweld;
using namespace spotweld::capi;

namespace {

AttentionOptions attention_options_of(Call call, const SpotweldAttentionOptions* options) {
  const auto [flags, scale, softcap, window, sinks] = or_defaults(options);
  if (flags & ~std::uint32_t{SPOTWELD_ATTENTION_CAUSAL}) {
    call.fail("options", "flags", "SPOTWELD_ATTENTION_* bits", to_string(flags));
  }
  AttentionOptions result{.causal = (flags & SPOTWELD_ATTENTION_CAUSAL) != 0,
                          .sinks = call.optional_view("sinks", sinks)};
  if (scale != 0) result.scale = scale;
  if (softcap != 0) result.softcap = softcap;
  if (window) result.window_left = window->left, result.window_right = window->right;
  return result;
}

AttentionResult attention_result_of(Call call, const SpotweldAttentionResult* result) {
  const auto& [out, lse] = call.required("result", result);
  return {call.output(&out), call.optional_view("lse", lse)};
}

AttentionSequences sequences_of(Call call, const SpotweldAttentionSequences* sequences) {
  const SpotweldAttentionSequences s = or_defaults(sequences);
  return {call.optional_view("cu_seqlens_q", s.cu_seqlens_q),
          call.optional_view("cu_seqlens_k", s.cu_seqlens_k),
          call.optional_view("key_lengths", s.key_lengths),
          call.optional_view("key_starts", s.key_starts)};
}

PagedSequences sequences_of(Call call, const SpotweldPagedSequences* sequences) {
  const SpotweldPagedSequences& s = call.required("sequences", sequences);
  return {call.view("block_table", &s.block_table), call.view("seq_lens", &s.seq_lens),
          call.optional_view("cu_seqlens_q", s.cu_seqlens_q)};
}

AttentionPrecision precision_of(Call call, SpotweldAttentionPrecision precision) {
  return call.choice("precision", "", precision, AttentionPrecision::kFp8);
}

}  // namespace

SpotweldStatus spotweld_attention_scratch_bytes(const SpotweldTensor* q, const SpotweldTensor* k,
                                                const SpotweldTensor* v,
                                                const SpotweldAttentionSequences* sequences,
                                                SpotweldAttentionPrecision precision,
                                                const SpotweldAttentionResult* result,
                                                size_t* bytes) {
  return calling("attention", [&](Call call) {
    call.required("bytes", bytes) = attention_scratch_bytes(
        call.view("q", q), call.view("k", k), call.view("v", v), sequences_of(call, sequences),
        precision_of(call, precision), attention_result_of(call, result));
  });
}

SpotweldStatus spotweld_attention(const SpotweldTensor* q, const SpotweldTensor* k,
                                  const SpotweldTensor* v,
                                  const SpotweldAttentionSequences* sequences,
                                  const SpotweldAttentionOptions* options,
                                  SpotweldAttentionPrecision precision,
                                  const SpotweldAttentionResult* result,
                                  const SpotweldTensor* scratch, SpotweldStream stream) {
  return calling("attention", [&](Call call) {
    attention(call.view("q", q), call.view("k", k), call.view("v", v),
              sequences_of(call, sequences), attention_options_of(call, options),
              precision_of(call, precision), attention_result_of(call, result),
              call.view("scratch", scratch), stream);
  });
}

SpotweldStatus spotweld_paged_attention_scratch_bytes(const SpotweldTensor* q,
                                                      const SpotweldKvCache* cache,
                                                      const SpotweldPagedSequences* sequences,
                                                      const SpotweldAttentionResult* result,
                                                      size_t* bytes) {
  return calling("paged_attention", [&](Call call) {
    call.required("bytes", bytes) = paged_attention_scratch_bytes(
        call.view("q", q), call.kv_cache(cache), sequences_of(call, sequences),
        attention_result_of(call, result));
  });
}

SpotweldStatus spotweld_paged_attention(const SpotweldTensor* q, const SpotweldKvCache* cache,
                                        const SpotweldPagedSequences* sequences,
                                        const SpotweldAttentionOptions* options,
                                        const SpotweldAttentionResult* result,
                                        const SpotweldTensor* scratch, SpotweldStream stream) {
  return calling("paged_attention", [&](Call call) {
    paged_attention(call.view("q", q), call.kv_cache(cache), sequences_of(call, sequences),
                    attention_options_of(call, options), attention_result_of(call, result),
                    call.view("scratch", scratch), stream);
  });
}

SpotweldStatus spotweld_merge_attention(const SpotweldTensor* out_a, const SpotweldTensor* lse_a,
                                        const SpotweldTensor* out_b, const SpotweldTensor* lse_b,
                                        const SpotweldTensor* out, const SpotweldTensor* lse,
                                        SpotweldStream stream) {
  return calling("merge_attention", [&](Call call) {
    merge_attention({call.view("out_a", out_a), call.view("lse_a", lse_a)},
                    {call.view("out_b", out_b), call.view("lse_b", lse_b)},
                    {call.view("out", out), call.view("lse", lse)}, stream);
  });
}
