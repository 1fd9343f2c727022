#include <cstdint>

#include "bindings/ffi/export.hpp"
#include "sampling/philox.hpp"
#include "sampling/sampling_call.hpp"

namespace spotweld::ffi {

std::int64_t generator_seed(std::int64_t seed, std::int64_t offset) {
  return seed_from_generator(seed, offset);
}
SPOTWELD_FFI_FUNCTION(generator_seed)

/// An option comes as a tensor or None, and as the number that stands in for None.
template <Text kName>
PerRow<double> real_option(OptionalIn<kName> rows, Double<kName> all) {
  if (rows) return *rows;
  return all.value;
}

template <Text kName>
PerRow<std::int64_t> integer_option(OptionalIn<kName, kIndices> rows, Int<kName> all) {
  if (rows) return *rows;
  return all.value;
}

template <Text kName>
using Reals = Composite<real_option<kName>>;
template <Text kName>
using Integers = Composite<integer_option<kName>>;

SamplingOptions sampling_options(Reals<"temperature"> temperature, Integers<"top_k"> top_k,
                                 Reals<"top_p"> top_p, Reals<"min_p"> min_p) {
  return {temperature, top_k, top_p, min_p};
}

RandomKey random_key(Integers<"seed"> seed, Integers<"offset"> offset) { return {seed, offset}; }

LogitAdjustments logit_adjustments(OptionalIn<"logit_bias"> logit_bias,
                                   OptionalIn<"token_mask", "int32"> token_mask,
                                   OptionalIn<"token_counts", "int32"> token_counts,
                                   OptionalIn<"prompt_mask", "int32"> prompt_mask,
                                   Reals<"repetition_penalty"> repetition,
                                   Reals<"presence_penalty"> presence,
                                   Reals<"frequency_penalty"> frequency) {
  return {token_mask, logit_bias, token_counts, prompt_mask, repetition, frequency, presence};
}

using Filters = Composite<sampling_options>;
using Adjustments = Composite<logit_adjustments>;

void sample(In<"logits"> logits, Filters options, Adjustments adjustments,
            Composite<random_key> key, Out<"out", "int64"> out, CurrentStream stream) {
  spotweld::sample(logits, adjustments, options, key, out, stream);
}
SPOTWELD_FFI_OPERATOR(sample)

void sample_with_info(In<"logits"> logits, Filters options, Adjustments adjustments,
                      Composite<random_key> key, Out<"out.ids", "int64"> ids,
                      Out<"out.logprob", "float32"> logprob, Out<"out.valid", "bool"> valid,
                      OptionalOut<"out.top_ids", "int64"> top_ids,
                      OptionalOut<"out.top_logprobs", "float32"> top_logprobs,
                      CurrentStream stream) {
  std::optional<TopLogprobs> top;
  if (top_ids && top_logprobs) top = {*top_ids, *top_logprobs};
  spotweld::sample_with_info(logits, adjustments, options, key, {ids, logprob, valid}, top, stream);
}
SPOTWELD_FFI_OPERATOR(sample_with_info)

void sampling_distribution(In<"logits"> logits, Filters options, Adjustments adjustments,
                           Out<"out"> out, CurrentStream stream) {
  spotweld::sampling_distribution(logits, adjustments, options, out, stream);
}
SPOTWELD_FFI_OPERATOR(sampling_distribution)

void process_logits(In<"logits"> logits, Filters options, Adjustments adjustments, Out<"out"> out,
                    CurrentStream stream) {
  spotweld::process_logits(logits, adjustments, options, out, stream);
}
SPOTWELD_FFI_OPERATOR(process_logits)

void verify_draft(In<"logits"> logits, Filters options, Adjustments adjustments,
                  Composite<random_key> key, In<"draft_ids", kIndices> draft_ids,
                  OptionalIn<"draft_probs"> draft_probs, Out<"out.ids", "int64"> ids,
                  Out<"out.accepted", "int64"> accepted, CurrentStream stream) {
  spotweld::verify_draft(logits, {draft_ids, draft_probs}, adjustments, options, key,
                         {ids, accepted}, stream);
}
SPOTWELD_FFI_OPERATOR(verify_draft)

void top_k_sampling(In<"logits"> logits, Integers<"k"> k, Reals<"temperature"> temperature,
                    Composite<random_key> key, Out<"out", "int64"> out, CurrentStream stream) {
  spotweld::top_k_sampling(logits, k, temperature, key, out, stream);
}
SPOTWELD_FFI_OPERATOR(top_k_sampling)

void top_p_sampling(In<"logits"> logits, Reals<"p"> p, Reals<"temperature"> temperature,
                    Composite<random_key> key, Out<"out", "int64"> out, CurrentStream stream) {
  spotweld::top_p_sampling(logits, p, temperature, key, out, stream);
}
SPOTWELD_FFI_OPERATOR(top_p_sampling)

/// One binding serves all of FlashInfer's samplers. Python sends the name of the one that was
/// called, which also says whether its input is logits or probabilities.
struct FlashInferInput {
  tvm::ffi::String op;
  SamplingNames names{.op = {op.data(), op.size()}};
  TensorView rows;

  explicit FlashInferInput(Arguments& call) : op(call.next_scalar<tvm::ffi::String>()) {
    if (names.op.ends_with("probs")) names.logits = "probs";
    call.rename(names.op);
    rows = call.next_tensor(names.logits, kFloats);
  }

  static void describe(Schema& schema) {
    schema.tensor("Tensor", "input");
    schema.scalar("str", "operator");
  }
};

void flashinfer_sampling(const FlashInferInput& input, OptionalIn<"indices", kIndices> indices,
                         Integers<"top_k"> top_k, Reals<"top_p"> top_p, Reals<"min_p"> min_p,
                         Composite<random_key> key, Out<"out", kIndices> out,
                         OptionalOut<"valid"> valid, Bool<"joint"> joint, CurrentStream stream) {
  const FlashInferVariant variant{indices, input.names.logits == "probs", joint};
  const SamplingOptions options{1.0, top_k, top_p, min_p};
  spotweld::sample({input.names, input.rows, kNoAdjustments, options, &variant}, key,
                   DrawResults{.ids = out, .valid = valid}, stream);
}
SPOTWELD_FFI_OPERATOR(flashinfer_sampling)

/// The result has the kind of the input, except that softmax makes probabilities of logits.
void flashinfer_filter(const FlashInferInput& input, Filters options, Out<"out"> out,
                       CurrentStream stream) {
  const FlashInferVariant variant{std::nullopt, input.names.logits == "probs"};
  const SamplingTask task =
      input.names.op.ends_with("logits") ? SamplingTask::kLogits : SamplingTask::kProbabilities;
  process({input.names, input.rows, kNoAdjustments, options, &variant}, task, out, stream);
}
SPOTWELD_FFI_OPERATOR(flashinfer_filter)

void chain_speculative_sampling(In<"target_probs"> target_probs, Composite<random_key> key,
                                In<"draft_token_ids", kIndices> draft_ids,
                                In<"draft_probs"> draft_probs, Out<"out", kIndices> ids,
                                Out<"emitted", kIndices> emitted,
                                Out<"accepted", kIndices> acceptable, CurrentStream stream) {
  const SamplingNames names{
      .op = "chain_speculative_sampling", .logits = "target_probs", .draft_ids = "draft_token_ids"};
  const FlashInferVariant variant{std::nullopt, true};
  spotweld::verify_draft({names, target_probs, kNoAdjustments, {}, &variant},
                         {draft_ids, draft_probs}, key, {ids, emitted}, acceptable, stream);
}
SPOTWELD_FFI_OPERATOR(chain_speculative_sampling)

}  // namespace spotweld::ffi
