#include "bindings/ffi/export.hpp"
#include "sampling/sampling_call.hpp"

namespace spotweld::ffi {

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

void sample(In<"logits"> logits, Composite<sampling_options> options, Composite<random_key> key,
            Out<"out", "int64"> out, CurrentStream stream) {
  spotweld::sample(logits, options, key, out, stream);
}
SPOTWELD_FFI_OPERATOR(sample)

void sample_with_info(In<"logits"> logits, Composite<sampling_options> options,
                      Composite<random_key> key, Out<"out.ids", "int64"> ids,
                      Out<"out.logprob", "float32"> logprob, Out<"out.valid", "bool"> valid,
                      CurrentStream stream) {
  spotweld::sample_with_info(logits, options, key, {ids, logprob, valid}, stream);
}
SPOTWELD_FFI_OPERATOR(sample_with_info)

void top_k_sampling(In<"logits"> logits, Integers<"k"> k, Reals<"temperature"> temperature,
                    In<"seed"> seed, Out<"out", "int64"> out, CurrentStream stream) {
  spotweld::top_k_sampling(logits, k, temperature, {.seed = seed}, out, stream);
}
SPOTWELD_FFI_OPERATOR(top_k_sampling)

void top_p_sampling(In<"logits"> logits, Reals<"p"> p, Reals<"temperature"> temperature,
                    In<"seed"> seed, Out<"out", "int64"> out, CurrentStream stream) {
  spotweld::top_p_sampling(logits, p, temperature, {.seed = seed}, out, stream);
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
  spotweld::sample({input.names, input.rows, options, key, out, std::nullopt, valid, &variant},
                   stream);
}
SPOTWELD_FFI_OPERATOR(flashinfer_sampling)

}  // namespace spotweld::ffi
