// The sampler's most general entry points. The public functions and the FlashInfer-compatible ones
// all call them.
#pragma once

#include <optional>
#include <string_view>

#include "sampling/adjusted_params.hpp"
#include "spotweld/sampling.hpp"

namespace spotweld {

/// The names by which error messages refer to the operator and its arguments.
struct SamplingNames {
  std::string_view op;
  std::string_view logits = "logits";
  std::string_view top_k = "top_k";
  std::string_view top_p = "top_p";
  std::string_view ids = "out";
  std::string_view draft_ids = "draft_ids";
};

/// The options that only FlashInfer's samplers have. With a variant, the logits of a draw must be a
/// matrix, and the ids may be int32.
struct FlashInferVariant {
  /// For each token to draw, the row that holds its logits and filter options.
  std::optional<TensorView> indices;
  bool probabilities = false;  ///< The input holds probabilities instead of logits.
  bool joint = false;          ///< Top-p is a fraction of the whole row, not of what top-k kept.
};

inline const LogitAdjustments kNoAdjustments;

/// Everything that decides the distribution of each row.
struct SamplingInput {
  SamplingNames names;
  const TensorView& logits;
  const LogitAdjustments& adjustments;
  const SamplingOptions& options;
  const FlashInferVariant* variant = nullptr;
};

struct DrawResults {
  const TensorView& ids;
  std::optional<TensorView> logprob = std::nullopt;
  std::optional<TensorView> valid = std::nullopt;
  std::optional<TopLogprobs> top = std::nullopt;
};

void sample(const SamplingInput& input, const RandomKey& key, const DrawResults& out,
            Stream stream);

/// `task` is kProbabilities or kLogits.
void process(const SamplingInput& input, SamplingTask task, const TensorView& out, Stream stream);

/// `acceptable` is like `out.accepted`, but also counts the drafts after a rejection that pass
/// their own test.
void verify_draft(const SamplingInput& input, const Draft& draft, const RandomKey& key,
                  const VerifiedDraft& out, const std::optional<TensorView>& acceptable,
                  Stream stream);

}  // namespace spotweld
