// The sampler's public functions. Each names itself and calls an entry point of sampling_call.hpp.
#include "spotweld/sampling.hpp"

#include "sampling/sampling_call.hpp"

namespace spotweld {

void sample(const TensorView& logits, const SamplingOptions& options, const RandomKey& key,
            const TensorView& out, Stream stream) {
  sample(logits, kNoAdjustments, options, key, out, stream);
}

void sample(const TensorView& logits, const LogitAdjustments& adjustments,
            const SamplingOptions& options, const RandomKey& key, const TensorView& out,
            Stream stream) {
  sample({{.op = "sample"}, logits, adjustments, options}, key, DrawResults{out}, stream);
}

void sample_with_info(const TensorView& logits, const SamplingOptions& options,
                      const RandomKey& key, const SampleInfo& out, Stream stream) {
  sample_with_info(logits, kNoAdjustments, options, key, out, std::nullopt, stream);
}

void sample_with_info(const TensorView& logits, const LogitAdjustments& adjustments,
                      const SamplingOptions& options, const RandomKey& key, const SampleInfo& out,
                      const std::optional<TopLogprobs>& top, Stream stream) {
  const SamplingNames names{.op = "sample_with_info", .ids = "out.ids"};
  const DrawResults results{out.ids, out.logprob, out.valid, top};
  sample({names, logits, adjustments, options}, key, results, stream);
}

void sampling_distribution(const TensorView& logits, const LogitAdjustments& adjustments,
                           const SamplingOptions& options, const TensorView& out, Stream stream) {
  const SamplingInput input{{.op = "sampling_distribution"}, logits, adjustments, options};
  process(input, SamplingTask::kProbabilities, out, stream);
}

void process_logits(const TensorView& logits, const LogitAdjustments& adjustments,
                    const SamplingOptions& options, const TensorView& out, Stream stream) {
  const SamplingInput input{{.op = "process_logits"}, logits, adjustments, options};
  process(input, SamplingTask::kLogits, out, stream);
}

void verify_draft(const TensorView& logits, const Draft& draft, const LogitAdjustments& adjustments,
                  const SamplingOptions& options, const RandomKey& key, const VerifiedDraft& out,
                  Stream stream) {
  const SamplingInput input{{.op = "verify_draft"}, logits, adjustments, options};
  verify_draft(input, draft, key, out, std::nullopt, stream);
}

void top_k_sampling(const TensorView& logits, const PerRow<std::int64_t>& k,
                    const PerRow<double>& temperature, const RandomKey& key, const TensorView& out,
                    Stream stream) {
  const SamplingNames names{.op = "top_k_sampling", .top_k = "k"};
  const SamplingOptions options{.temperature = temperature, .top_k = k};
  sample({names, logits, kNoAdjustments, options}, key, DrawResults{out}, stream);
}

void top_p_sampling(const TensorView& logits, const PerRow<double>& p,
                    const PerRow<double>& temperature, const RandomKey& key, const TensorView& out,
                    Stream stream) {
  const SamplingNames names{.op = "top_p_sampling", .top_p = "p"};
  const SamplingOptions options{.temperature = temperature, .top_p = p};
  sample({names, logits, kNoAdjustments, options}, key, DrawResults{out}, stream);
}

}  // namespace spotweld
