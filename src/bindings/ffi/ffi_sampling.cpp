// Each option comes as a tensor or none, and then as the number that stands in for none.
#include <tvm/ffi/string.h>

#include "bindings/ffi/ffi.hpp"
#include "sampling/sampling_call.hpp"

namespace spotweld::ffi {
namespace {

constexpr std::string_view kIntegers = "int32 or int64";

PerRow<double> option(const Call& call, std::string_view name, OptionalTensor rows, double all) {
  if (rows.has_value()) return call.view(name, rows.value());
  return all;
}

PerRow<std::int64_t> option(const Call& call, std::string_view name, OptionalTensor rows,
                            std::int64_t all) {
  if (rows.has_value()) return call.view(name, rows.value(), kIntegers);
  return all;
}

SamplingOptions options_of(const Call& call, OptionalTensor temperatures, OptionalTensor top_ks,
                           OptionalTensor top_ps, OptionalTensor min_ps, double temperature,
                           std::int64_t top_k, double top_p, double min_p) {
  return {option(call, "temperature", temperatures, temperature),
          option(call, "top_k", top_ks, top_k), option(call, "top_p", top_ps, top_p),
          option(call, "min_p", min_ps, min_p)};
}

RandomKey key_of(const Call& call, OptionalTensor seeds, OptionalTensor offsets, std::int64_t seed,
                 std::int64_t offset) {
  return {option(call, "seed", seeds, seed), option(call, "offset", offsets, offset)};
}

void sample(Tensor logits, OptionalTensor temperatures, OptionalTensor top_ks,
            OptionalTensor top_ps, OptionalTensor min_ps, OptionalTensor seeds,
            OptionalTensor offsets, Tensor out, double temperature, std::int64_t top_k,
            double top_p, double min_p, std::int64_t seed, std::int64_t offset) {
  const Call call("sample");
  const TensorView input = call.view("logits", logits);
  spotweld::sample(
      input,
      options_of(call, temperatures, top_ks, top_ps, min_ps, temperature, top_k, top_p, min_p),
      key_of(call, seeds, offsets, seed, offset), call.view("out", out, "int64"),
      stream_of(logits));
}

void sample_with_info(Tensor logits, OptionalTensor temperatures, OptionalTensor top_ks,
                      OptionalTensor top_ps, OptionalTensor min_ps, OptionalTensor seeds,
                      OptionalTensor offsets, Tensor ids, Tensor logprob, Tensor valid,
                      double temperature, std::int64_t top_k, double top_p, double min_p,
                      std::int64_t seed, std::int64_t offset) {
  const Call call("sample_with_info");
  const TensorView input = call.view("logits", logits);
  const SampleInfo info{call.view("out.ids", ids, "int64"),
                        call.view("out.logprob", logprob, "float32"),
                        call.view("out.valid", valid, "bool")};
  spotweld::sample_with_info(
      input,
      options_of(call, temperatures, top_ks, top_ps, min_ps, temperature, top_k, top_p, min_p),
      key_of(call, seeds, offsets, seed, offset), info, stream_of(logits));
}

void top_k_sampling(Tensor logits, OptionalTensor ks, OptionalTensor temperatures, Tensor seed,
                    Tensor out, std::int64_t k, double temperature) {
  const Call call("top_k_sampling");
  const TensorView input = call.view("logits", logits);
  spotweld::top_k_sampling(
      input, option(call, "k", ks, k), option(call, "temperature", temperatures, temperature),
      {.seed = call.view("seed", seed)}, call.view("out", out, "int64"), stream_of(logits));
}

void top_p_sampling(Tensor logits, OptionalTensor ps, OptionalTensor temperatures, Tensor seed,
                    Tensor out, double p, double temperature) {
  const Call call("top_p_sampling");
  const TensorView input = call.view("logits", logits);
  spotweld::top_p_sampling(
      input, option(call, "p", ps, p), option(call, "temperature", temperatures, temperature),
      {.seed = call.view("seed", seed)}, call.view("out", out, "int64"), stream_of(logits));
}

void flashinfer_sampling(Tensor input, OptionalTensor indices, OptionalTensor top_ks,
                         OptionalTensor top_ps, OptionalTensor min_ps, OptionalTensor seeds,
                         OptionalTensor offsets, Tensor out, OptionalTensor valid,
                         std::int64_t top_k, double top_p, double min_p, std::int64_t seed,
                         std::int64_t offset, const tvm::ffi::String& op, bool probabilities,
                         bool joint) {
  const SamplingNames names{.op = {op.data(), op.size()},
                            .logits = probabilities ? "probs" : "logits"};
  const Call call(names.op);
  const TensorView rows = call.view(names.logits, input);
  const SamplingOptions options =
      options_of(call, {}, top_ks, top_ps, min_ps, 1, top_k, top_p, min_p);
  const RandomKey key = key_of(call, seeds, offsets, seed, offset);
  const FlashInferVariant variant{call.view("indices", indices, kIntegers), probabilities, joint};
  spotweld::sample({names, rows, options, key, call.view("out", out, kIntegers), std::nullopt,
                    call.view("valid", valid), &variant},
                   stream_of(input));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(sample)
SPOTWELD_FFI_EXPORT(sample_with_info)
SPOTWELD_FFI_EXPORT(top_k_sampling)
SPOTWELD_FFI_EXPORT(top_p_sampling)
SPOTWELD_FFI_EXPORT(flashinfer_sampling)
