// The sampler's most general entry point. The public functions and the FlashInfer-compatible ones
// all call it.
#pragma once

#include <optional>
#include <string_view>

#include "spotweld/sampling.hpp"

namespace spotweld {

/// The names by which error messages refer to the operator and its arguments.
struct SamplingNames {
  std::string_view op;
  std::string_view logits = "logits";
  std::string_view top_k = "top_k";
  std::string_view top_p = "top_p";
  std::string_view ids = "out";
};

/// The options that only FlashInfer's samplers have. With a variant, the logits must be a matrix,
/// and the ids may be int32.
struct FlashInferVariant {
  /// For each token to draw, the row that holds its logits and filter options.
  std::optional<TensorView> indices;
  bool probabilities = false;  ///< The input holds probabilities instead of logits.
  bool joint = false;          ///< Top-p is a fraction of the whole row, not of what top-k kept.
};

struct SamplingCall {
  SamplingNames names;
  const TensorView& logits;
  const SamplingOptions& options;
  const RandomKey& key;
  const TensorView& ids;
  std::optional<TensorView> logprob = std::nullopt;
  std::optional<TensorView> valid = std::nullopt;
  const FlashInferVariant* variant = nullptr;
};

void sample(const SamplingCall& call, Stream stream);

}  // namespace spotweld
