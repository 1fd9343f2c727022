// Sampling of tokens from logits, with masks, penalties, temperature, top-k, top-p and min-p, and
// the verification of speculative drafts. A draw is one launch, with no sort and no scratch, and is
// exact for any top-k and top-p.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// The largest last dimension of `logits`.
inline constexpr std::int64_t kMaxVocabulary = 1 << 24;

/// The largest last dimension of the tensors in TopLogprobs.
inline constexpr std::int64_t kMaxTopLogprobs = 64;

/// The largest last dimension of Draft::ids.
inline constexpr std::int64_t kMaxDrafts = 1024;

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

/// Changes to single tokens' logits. They apply in this order, before SamplingOptions, and each
/// step rounds to float32. The leading dimensions of each tensor broadcast to those of the logits.
///
/// A mask is int32 [..., ceil(vocabulary / 32)], as in xgrammar: token t is in the mask if bit
/// t % 32 of word t / 32 is set.
///
/// A penalty needs the tokens that it applies to. Without them, anything but its default is
/// refused.
struct LogitAdjustments {
  /// The mask of the tokens that may be drawn. The others' logits count as -inf, even if NaN.
  std::optional<TensorView> token_mask = std::nullopt;
  /// [..., vocabulary], as float32, float16 or bfloat16. It is added to the logits.
  std::optional<TensorView> logit_bias = std::nullopt;
  /// [..., vocabulary], as int32: how often each token has been generated. A negative
  /// count is read as 0. If this is absent, no token has been generated.
  std::optional<TensorView> token_counts = std::nullopt;
  /// The mask of the prompt's tokens. If it is absent, the prompt is not penalized.
  std::optional<TensorView> prompt_mask = std::nullopt;
  /// Above 0. For a token that is in the prompt or has been generated, it divides a positive logit
  /// and multiplies any other. It needs `token_counts` or `prompt_mask`.
  PerRow<double> repetition_penalty = 1.0;
  /// Subtracted once for each time that the token has been generated. It needs `token_counts`.
  PerRow<double> frequency_penalty = 0.0;
  /// Subtracted once if the token has been generated. It needs `token_counts`.
  PerRow<double> presence_penalty = 0.0;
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

/// Adjusts the logits and draws from them, in one launch.
SPOTWELD_API void sample(const TensorView& logits, const LogitAdjustments& adjustments,
                         const SamplingOptions& options, const RandomKey& key,
                         const TensorView& out, Stream stream = nullptr);

/// The outputs of sample_with_info(). Each has one element for each row of the logits.
struct SampleInfo {
  /// The token, as int64.
  TensorView ids;
  /// The token's log-probability under the raw logits, as float32. Of all the options and
  /// adjustments, only `token_mask` changes it. It is NaN for an invalid row.
  TensorView logprob;
  /// A bool that is false for an invalid row, which gets id 0 instead of a draw.
  TensorView valid;
};

/// Draws as sample() does, and also gives each token's log-probability. An invalid row is not an
/// error here, and is reported in `out.valid` instead.
SPOTWELD_API void sample_with_info(const TensorView& logits, const SamplingOptions& options,
                                   const RandomKey& key, const SampleInfo& out,
                                   Stream stream = nullptr);

/// The n likeliest tokens of each row, likeliest first. Among equals, the lower id comes first.
/// Both tensors are [..., n].
struct TopLogprobs {
  /// int64. It is -1 where a row has no more allowed logits above -inf, or has a NaN.
  TensorView ids;
  /// float32, and defined as SampleInfo::logprob is. It is -inf where the tokens have run out,
  /// and NaN in a row that has a NaN or no token at all.
  TensorView logprobs;
};

/// Adjusts the logits, draws from them and, if `top` is given, finds the likeliest tokens, all in
/// one launch.
SPOTWELD_API void sample_with_info(const TensorView& logits, const LogitAdjustments& adjustments,
                                   const SamplingOptions& options, const RandomKey& key,
                                   const SampleInfo& out, const std::optional<TopLogprobs>& top,
                                   Stream stream = nullptr);

/// Writes the probability with which sample() would draw each token. `out` has the shape of
/// `logits`, and is float32, float16 or bfloat16. An invalid row becomes 0, and is an error.
SPOTWELD_API void sampling_distribution(const TensorView& logits,
                                        const LogitAdjustments& adjustments,
                                        const SamplingOptions& options, const TensorView& out,
                                        Stream stream = nullptr);

/// Like sampling_distribution(), but writes the logits whose softmax is that distribution. They are
/// adjusted and divided by the temperature, and a dropped token's is -inf. A greedy row keeps one
/// logit, which is not divided.
SPOTWELD_API void process_logits(const TensorView& logits, const LogitAdjustments& adjustments,
                                 const SamplingOptions& options, const TensorView& out,
                                 Stream stream = nullptr);

/// The tokens that have been proposed as the next n of each sequence.
struct Draft {
  /// [batch, n], as int32 or int64. A -1 ends a sequence's draft early.
  TensorView ids;
  /// [batch, n, vocabulary], as float32, float16 or bfloat16: the distributions that the ids were
  /// drawn from. Without them the result is still exact, but sampled drafts are kept less often.
  std::optional<TensorView> probs = std::nullopt;
};

/// The outputs of verify_draft(), both int64.
struct VerifiedDraft {
  /// [batch, n + 1]: the drafts that were kept, then one new token, and then -1s.
  TensorView ids;
  /// [batch]: how many drafts were kept.
  TensorView accepted;
};

/// Speculative sampling, in two launches. The tokens in `out.ids` have the distribution that calls
/// of sample() would give them one by one. A greedy sequence keeps only its argmax tokens.
///
/// `logits` is [batch, n + 1, vocabulary], where row i holds the logits that follow the first i
/// drafts. The options, the key and the adjustments have a value or a row for each sequence, and
/// the penalties also count the drafts before each row. A `token_mask` or `logit_bias` of rank 3
/// has a row for each row of the logits. The random numbers differ from sample()'s for the same
/// key.
///
/// A draft id that is out of range is an error. So is an invalid row, but only if all the drafts
/// before it are kept. Both errors are deferred on a GPU.
SPOTWELD_API void verify_draft(const TensorView& logits, const Draft& draft,
                               const LogitAdjustments& adjustments, const SamplingOptions& options,
                               const RandomKey& key, const VerifiedDraft& out,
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
