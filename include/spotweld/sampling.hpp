// Sampling of tokens from logits, with temperature, top-k, top-p and min-p. A call is one launch,
// with no sort and no scratch, and the draw is exact for any top-k and top-p.
#pragma once

#include <cstdint>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// The largest last dimension of `logits`.
inline constexpr std::int64_t kMaxVocabulary = 1 << 24;

/// An option's value: one number for all rows, or a tensor on the device of the logits. The tensor
/// has rank 0, or the shape of the result, with an element for each row. A tensor of reals is
/// float32, float16 or bfloat16, and a tensor of integers is int32 or int64. Reals are rounded to
/// float32.
template <class Number>
using PerRow = std::variant<Number, TensorView>;

/// The state of the Philox4x32-10 generator. The same key draws the same token from the same row,
/// so advance `offset` by 1 after each call.
///
/// With a seed for each row, a row's token does not depend on its place in the batch. With one
/// seed, each row draws from its own subsequence. The CPU and the GPU round exponentials
/// differently, so on rare rows they draw different tokens from the same key.
///
/// While a CUDA graph is being captured, the seed or the offset must be a tensor. Otherwise every
/// replay would repeat the draw, so the call throws unless it is greedy.
struct RandomKey {
  PerRow<std::int64_t> seed = 0;
  PerRow<std::int64_t> offset = 0;
};

/// The options apply in this order, and the defaults leave the distribution unchanged. A filter
/// keeps or drops equal logits together, so ties can make top_k keep more than k tokens.
struct SamplingOptions {
  /// Divides the logits, and must not be negative. Below 1e-5 the row is greedy: its token is the
  /// first of those with the largest logit. A temperature above 1e37 counts as 1e37.
  PerRow<double> temperature = 1.0;
  /// Keeps a token if fewer than this many logits are larger. Zero or less keeps all tokens.
  PerRow<std::int64_t> top_k = 0;
  /// From 0 to 1. Keeps a token if the larger ones hold less than this share of the probability
  /// that top_k left. The likeliest tokens always stay.
  PerRow<double> top_p = 1.0;
  /// From 0 to 1. Keeps a token if it is at least this many times as likely as the likeliest.
  PerRow<double> min_p = 0.0;
};

/// Draws a token from each row of `logits`, and writes its id to `out`.
///
/// `logits` is [..., vocabulary], as float32, float16 or bfloat16, and `out` is int64 [...]. A
/// logit of -inf is never drawn, and logits of +inf share all the probability equally.
///
/// A row is invalid if it has a NaN, is all -inf, or has an out-of-range option in a tensor. It
/// gets id 0 and is an error, which is deferred on a GPU (see check.hpp).
SPOTWELD_API void sample(const TensorView& logits, const SamplingOptions& options,
                         const RandomKey& key, const TensorView& out, Stream stream = nullptr);

/// The outputs of sample_with_info(). Each has one element for each row of the logits.
struct SampleInfo {
  /// The token, as int64.
  TensorView ids;
  /// The token's log-probability under the raw logits, before the temperature and the filters, as
  /// float32. It is NaN for an invalid row.
  TensorView logprob;
  /// A bool that is false for an invalid row, which gets id 0 instead of a draw.
  TensorView valid;
};

/// Draws as sample() does, and also gives each token's log-probability. An invalid row is not an
/// error here, and is reported in `out.valid` instead.
SPOTWELD_API void sample_with_info(const TensorView& logits, const SamplingOptions& options,
                                   const RandomKey& key, const SampleInfo& out,
                                   Stream stream = nullptr);

/// Runs sample() with only a temperature and top-k.
SPOTWELD_API void top_k_sampling(const TensorView& logits, const PerRow<std::int64_t>& k,
                                 const PerRow<double>& temperature, const RandomKey& key,
                                 const TensorView& out, Stream stream = nullptr);
/// Runs sample() with only a temperature and top-p.
SPOTWELD_API void top_p_sampling(const TensorView& logits, const PerRow<double>& p,
                                 const PerRow<double>& temperature, const RandomKey& key,
                                 const TensorView& out, Stream stream = nullptr);

}  // namespace spotweld
