// Drawing tokens from logits. docs/sampling.md has the rules in full.
#pragma once

#include <cstdint>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

inline constexpr std::int64_t kMaxVocabulary = 1 << 24;

/// A number for all rows, or a tensor: one of rank 0, or one with an element for each row.
/// A tensor of reals is float32, float16 or bfloat16, and one of integers int32 or int64.
template <class Number>
using PerRow = std::variant<Number, TensorView>;

/// The same key draws the same token from the same row, so advance `offset` by 1 after each call.
/// With a seed for each row, that holds wherever the row is in whatever batch. With one seed, each
/// row has its own subsequence. In a CUDA graph one of the two must be a tensor.
struct RandomKey {
  PerRow<std::int64_t> seed = 0;
  PerRow<std::int64_t> offset = 0;
};

/// Applied in this order. A filter keeps or drops equal logits together.
struct SamplingOptions {
  /// Divides the logits. Below 1e-5, the token is the first of the largest.
  PerRow<double> temperature = 1.0;
  /// Keeps a token if fewer than this many are larger. Zero or less keeps all.
  PerRow<std::int64_t> top_k = 0;
  /// Keeps a token if the larger ones have less than this share of what top_k left. The largest
  /// always stay.
  PerRow<double> top_p = 1.0;
  /// Keeps a token that is at least this many times as likely as the likeliest.
  PerRow<double> min_p = 0.0;
};

/// Draws a token from each row of `logits`, in one launch and with no scratch.
///
/// `logits` is [..., vocabulary], as float32, float16 or bfloat16, and `out` is [...], as int64.
/// A row that has a NaN, is all -inf, or has an option out of range in a tensor gets id 0, and is
/// an error: the call throws on the CPU, and check() or a later call on a GPU.
SPOTWELD_API void sample(const TensorView& logits, const SamplingOptions& options,
                         const RandomKey& key, const TensorView& out, Stream stream = nullptr);

struct SampleInfo {
  TensorView ids;
  /// Float32: the token's log-probability with no temperature or filter, or NaN if not `valid`.
  TensorView logprob;
  /// Bool: false for the rows that got id 0 in place of a draw.
  TensorView valid;
};

/// sample(), except that a row with nothing to draw is no error. `out.valid` tells of it.
SPOTWELD_API void sample_with_info(const TensorView& logits, const SamplingOptions& options,
                                   const RandomKey& key, const SampleInfo& out,
                                   Stream stream = nullptr);

/// sample() with one filter.
SPOTWELD_API void top_k_sampling(const TensorView& logits, const PerRow<std::int64_t>& k,
                                 const PerRow<double>& temperature, const RandomKey& key,
                                 const TensorView& out, Stream stream = nullptr);
SPOTWELD_API void top_p_sampling(const TensorView& logits, const PerRow<double>& p,
                                 const PerRow<double>& temperature, const RandomKey& key,
                                 const TensorView& out, Stream stream = nullptr);

}  // namespace spotweld
