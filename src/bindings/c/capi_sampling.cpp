#include "bindings/c/capi_call.hpp"
#include "spotweld/sampling.hpp"

using namespace spotweld;
using namespace spotweld::capi;

namespace {

static_assert(SPOTWELD_MAX_VOCABULARY == kMaxVocabulary);
static_assert(SPOTWELD_MAX_TOP_LOGPROBS == kMaxTopLogprobs);
static_assert(SPOTWELD_MAX_DRAFTS == kMaxDrafts);

/// Leaves C++'s default in place of an option that is not given.
template <class Option, class Number>
void set(Call call, Name name, const Option& option, PerRow<Number>& value) {
  if (!option.given) {
    if (option.number == 0 && option.tensor == nullptr) return;
    call.fail({name.argument, "given"}, "", "set along with a number or tensor", "0");
  }
  value = option.tensor ? PerRow<Number>(call.view(name, option.tensor)) : option.number;
}

SamplingOptions options_of(Call call, const SpotweldSamplingOptions* options) {
  const SpotweldSamplingOptions given = or_defaults(options);
  SamplingOptions result;
  set(call, "temperature", given.temperature, result.temperature);
  set(call, "top_k", given.top_k, result.top_k);
  set(call, "top_p", given.top_p, result.top_p);
  set(call, "min_p", given.min_p, result.min_p);
  return result;
}

LogitAdjustments adjustments_of(Call call, const SpotweldLogitAdjustments* adjustments) {
  const SpotweldLogitAdjustments given = or_defaults(adjustments);
  LogitAdjustments result{.token_mask = call.optional_view("token_mask", given.token_mask),
                          .logit_bias = call.optional_view("logit_bias", given.logit_bias),
                          .token_counts = call.optional_view("token_counts", given.token_counts),
                          .prompt_mask = call.optional_view("prompt_mask", given.prompt_mask)};
  set(call, "repetition_penalty", given.repetition_penalty, result.repetition_penalty);
  set(call, "frequency_penalty", given.frequency_penalty, result.frequency_penalty);
  set(call, "presence_penalty", given.presence_penalty, result.presence_penalty);
  return result;
}

RandomKey key_of(Call call, const SpotweldRandomKey* key) {
  const SpotweldRandomKey& given = call.required("key", key);
  RandomKey result;
  set(call, "seed", given.seed, result.seed);
  set(call, "offset", given.offset, result.offset);
  return result;
}

}  // namespace

SpotweldStatus spotweld_sample(const SpotweldTensor* logits, const SpotweldSamplingOptions* options,
                               const SpotweldRandomKey* key, const SpotweldTensor* out,
                               SpotweldStream stream) {
  return spotweld_sample_adjusted(logits, nullptr, options, key, out, stream);
}

SpotweldStatus spotweld_sample_with_info(const SpotweldTensor* logits,
                                         const SpotweldSamplingOptions* options,
                                         const SpotweldRandomKey* key, const SpotweldTensor* ids,
                                         const SpotweldTensor* logprob, const SpotweldTensor* valid,
                                         SpotweldStream stream) {
  return spotweld_sample_adjusted_with_info(logits, nullptr, options, key, ids, logprob, valid,
                                            nullptr, nullptr, stream);
}

SpotweldStatus spotweld_sample_adjusted(const SpotweldTensor* logits,
                                        const SpotweldLogitAdjustments* adjustments,
                                        const SpotweldSamplingOptions* options,
                                        const SpotweldRandomKey* key, const SpotweldTensor* out,
                                        SpotweldStream stream) {
  return calling("sample", [&](Call call) {
    sample(call.view("logits", logits), adjustments_of(call, adjustments),
           options_of(call, options), key_of(call, key), call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_sample_adjusted_with_info(
    const SpotweldTensor* logits, const SpotweldLogitAdjustments* adjustments,
    const SpotweldSamplingOptions* options, const SpotweldRandomKey* key, const SpotweldTensor* ids,
    const SpotweldTensor* logprob, const SpotweldTensor* valid, const SpotweldTensor* top_ids,
    const SpotweldTensor* top_logprobs, SpotweldStream stream) {
  return calling("sample_with_info", [&](Call call) {
    const SampleInfo out{call.view("ids", ids), call.view("logprob", logprob),
                         call.view("valid", valid)};
    std::optional<TopLogprobs> top;
    if (top_ids || top_logprobs) {
      top = {call.view("top_ids", top_ids), call.view("top_logprobs", top_logprobs)};
    }
    sample_with_info(call.view("logits", logits), adjustments_of(call, adjustments),
                     options_of(call, options), key_of(call, key), out, top, stream);
  });
}

SpotweldStatus spotweld_sampling_distribution(const SpotweldTensor* logits,
                                              const SpotweldLogitAdjustments* adjustments,
                                              const SpotweldSamplingOptions* options,
                                              const SpotweldTensor* out, SpotweldStream stream) {
  return calling("sampling_distribution", [&](Call call) {
    sampling_distribution(call.view("logits", logits), adjustments_of(call, adjustments),
                          options_of(call, options), call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_process_logits(const SpotweldTensor* logits,
                                       const SpotweldLogitAdjustments* adjustments,
                                       const SpotweldSamplingOptions* options,
                                       const SpotweldTensor* out, SpotweldStream stream) {
  return calling("process_logits", [&](Call call) {
    process_logits(call.view("logits", logits), adjustments_of(call, adjustments),
                   options_of(call, options), call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_verify_draft(const SpotweldTensor* logits, const SpotweldTensor* draft_ids,
                                     const SpotweldTensor* draft_probs,
                                     const SpotweldLogitAdjustments* adjustments,
                                     const SpotweldSamplingOptions* options,
                                     const SpotweldRandomKey* key, const SpotweldTensor* ids,
                                     const SpotweldTensor* accepted, SpotweldStream stream) {
  return calling("verify_draft", [&](Call call) {
    const Draft draft{call.view("draft_ids", draft_ids),
                      call.optional_view("draft_probs", draft_probs)};
    const VerifiedDraft out{call.view("ids", ids), call.view("accepted", accepted)};
    verify_draft(call.view("logits", logits), draft, adjustments_of(call, adjustments),
                 options_of(call, options), key_of(call, key), out, stream);
  });
}

SpotweldStatus spotweld_top_k_sampling(const SpotweldTensor* logits, const SpotweldInteger* k,
                                       const SpotweldReal* temperature,
                                       const SpotweldRandomKey* key, const SpotweldTensor* out,
                                       SpotweldStream stream) {
  return calling("top_k_sampling", [&](Call call) {
    SamplingOptions options;
    set(call, "k", call.required("k", k), options.top_k);
    set(call, "temperature", or_defaults(temperature), options.temperature);
    top_k_sampling(call.view("logits", logits), options.top_k, options.temperature,
                   key_of(call, key), call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_top_p_sampling(const SpotweldTensor* logits, const SpotweldReal* p,
                                       const SpotweldReal* temperature,
                                       const SpotweldRandomKey* key, const SpotweldTensor* out,
                                       SpotweldStream stream) {
  return calling("top_p_sampling", [&](Call call) {
    SamplingOptions options;
    set(call, "p", call.required("p", p), options.top_p);
    set(call, "temperature", or_defaults(temperature), options.temperature);
    top_p_sampling(call.view("logits", logits), options.top_p, options.temperature,
                   key_of(call, key), call.view("out", out), stream);
  });
}
