// The sampler in its most general form, of which the public functions and FlashInfer's are cases.
#pragma once

#include <optional>
#include <string_view>

#include "spotweld/sampling.hpp"

namespace spotweld {

/// What errors call the operator and its arguments.
struct SamplingNames {
  std::string_view op;
  std::string_view logits = "logits";
  std::string_view top_k = "top_k";
  std::string_view top_p = "top_p";
  std::string_view ids = "out";
};

/// FlashInfer's samplers take a matrix, and may write int32.
struct FlashInferVariant {
  /// For each token to draw, the row that has its logits and filters.
  std::optional<TensorView> indices;
  bool probabilities = false;
  bool joint = false;  ///< Top-p is a share of the whole row, and not of what top-k left.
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
