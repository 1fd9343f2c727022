#include "bindings/c/capi_call.hpp"
#include "spotweld/sampling.hpp"

using namespace spotweld;
using namespace spotweld::capi;

namespace {

static_assert(SPOTWELD_MAX_VOCABULARY == kMaxVocabulary);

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
  return calling("sample", [&](Call call) {
    sample(call.view("logits", logits), options_of(call, options), key_of(call, key),
           call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_sample_with_info(const SpotweldTensor* logits,
                                         const SpotweldSamplingOptions* options,
                                         const SpotweldRandomKey* key, const SpotweldTensor* ids,
                                         const SpotweldTensor* logprob, const SpotweldTensor* valid,
                                         SpotweldStream stream) {
  return calling("sample_with_info", [&](Call call) {
    const SampleInfo out{call.view("ids", ids), call.view("logprob", logprob),
                         call.view("valid", valid)};
    sample_with_info(call.view("logits", logits), options_of(call, options), key_of(call, key), out,
                     stream);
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
