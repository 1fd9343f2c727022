// The draw of one token, shared by the CPU and the GPU. sampling_cluster.cu describes the whole
// algorithm.
//
// Every filter keeps the tokens whose logit is at least some threshold. Each token has a mass,
// which is its unnormalized probability as a fixed-point integer. The masses of the kept tokens are
// laid end to end in column order, and a uniformly random point selects one. Integer sums have no
// order, so the token depends neither on how the row was split among threads, nor on which dropped
// tokens were examined.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/fixed_point.hpp"
#include "core/radix_select.hpp"

namespace spotweld {

/// One row's options, with the special cases resolved. A greedy row, or one with a top_p of 0, has
/// a top_k of 1.
struct RowOptions {
  std::uint32_t top_k;  ///< 0 if top-k is off.
  float top_p;          ///< Above 0, and 1 if top-p is off.
  float min_p;
  float temperature;  ///< Above 0, and finite.
  float exp2_scale;   ///< log2(e) / temperature.
  bool valid;         ///< The options are in range, and the source row exists.
  bool greedy;        ///< Take the first of the largest logits.
};

/// Maps the values of a row to unnormalized probabilities from 0 to 1. The weight of a logit x is
/// exp((x - row_max) / temperature).
class TokenWeights {
 public:
  SPOTWELD_INLINE TokenWeights(bool probabilities, float row_max, float exp2_scale = kLog2E)
      : row_max_(row_max), scale_(exp2_scale), linear_(probabilities || row_max == kInfinity) {
    // Probabilities take no temperature, and are scaled by a power of two, which is exact. If the
    // row max is +inf, the scale is 0, so that the infinite values share all the mass.
    const float size = at_most(at_least(row_max, 0x1p-126F), 0x1p125F);
    if (linear_) {
      scale_ =
          row_max == kInfinity ? 0 : from_bits(bits_of(0x1p126F) - (bits_of(size) & kInfinityBits));
    }
  }

  /// The smallest value that can be drawn. A logit of -inf or a probability of 0 never is.
  SPOTWELD_INLINE static float lowest(bool probabilities) {
    return probabilities ? next_up(0) : kLowestFinite;
  }

  /// The weights of `x`, or 0 where it is below `threshold`. The NaN from infinity * 0 becomes 1.
  template <class Values>
  SPOTWELD_INLINE Values of(const Values& x, float threshold) const {
    return where_at_least(x, threshold,
                          linear_ ? magnitude_up_to(x * x.all(scale_), 1) : of_logits(x));
  }

  /// True if of_logits(), which is faster, gives the same weights as of() with this threshold.
  SPOTWELD_INLINE bool keeps_all_logits(float threshold) const {
    return !linear_ && threshold <= kLowestFinite;
  }

  template <class Values>
  SPOTWELD_INLINE Values of_logits(const Values& x) const {
    return exp2((x - x.all(row_max_)) * x.all(scale_));
  }

  /// The smallest value that is at least `ratio` times as likely as the row max.
  SPOTWELD_INLINE float min_p_threshold(float ratio, float temperature) const {
    if (linear_) return ratio * row_max_;
    const float gap = temperature * logf(ratio);
    const float threshold = row_max_ + gap;
    return threshold - row_max_ < gap ? next_up(threshold) : threshold;
  }

  /// A value from `low` to `high` whose weight is about the geometric mean of theirs.
  SPOTWELD_INLINE float midpoint(float low, float high) const {
    return at_most(at_least(linear_ ? sqrtf(low) * sqrtf(high) : low / 2 + high / 2, low), high);
  }

 private:
  float row_max_;
  float scale_;
  bool linear_;  ///< A weight is x * scale_, with no exponential.
};

struct alignas(8) Token {
  float value;
  std::uint32_t column;
};

/// Maps 64 random bits to a point from 0 to `mass - 1`.
SPOTWELD_INLINE std::uint64_t point_in(std::uint64_t mass, std::uint64_t random_bits) {
#ifdef __CUDA_ARCH__
  return __umul64hi(mass, random_bits);
#else
  return static_cast<std::uint64_t>(static_cast<__uint128_t>(mass) * random_bits >> 64);
#endif
}

/// Applies min-p and top-p to the tokens at or above `threshold`, which are those that top-k kept,
/// and draws one. Top-p is a fraction of `reference_mass`, or of the mass of those tokens if that
/// argument is 0.
///
/// Top-p is rejection sampling. A pick is in the nucleus if the mass of the larger tokens is below
/// p. If it is not, then neither is any token that is no larger, so the next pick is among the
/// larger tokens only. The whole nucleus always remains, so an accepted pick has exactly its
/// distribution.
///
/// `tokens.sum_mass(weights, threshold)` returns the mass at or above a threshold.
/// `tokens.pick(weights, threshold, point)` returns the token at a point of the mass that was
/// summed last. `random(i)` returns 64 bits for pick `i`.
template <class Tokens, class Random>
SPOTWELD_INLINE Token draw(Tokens& tokens, const RowOptions& options, const TokenWeights& weights,
                           float threshold, std::uint64_t reference_mass, Random random) {
  const bool has_nucleus = options.top_p < 1;
  if (options.min_p > 0) {
    if (has_nucleus && reference_mass == 0) reference_mass = tokens.sum_mass(weights, threshold);
    threshold = at_least(weights.min_p_threshold(options.min_p, options.temperature), threshold);
  }
  Token token{};
  for (std::uint32_t picks = 0;; ++picks) {
    const std::uint64_t mass = tokens.sum_mass(weights, threshold);
    if (reference_mass == 0) reference_mass = mass;
    if (picks > 0 &&
        static_cast<double>(mass) < options.top_p * static_cast<double>(reference_mass)) {
      break;
    }
    token = tokens.pick(weights, threshold, options.greedy ? 0 : point_in(mass, random(picks)));
    if (!has_nucleus) break;
    threshold = next_up(token.value);
  }
  return token;
}

/// A logit's log-probability, given the row's mass at temperature 1. The row max's own weight of 1
/// is subtracted in fixed point, so that log1p stays accurate for a token that is almost certain.
SPOTWELD_INLINE float log_probability(float logit, float row_max, std::uint64_t mass,
                                      const FixedPointScale& scale) {
  const auto rest = static_cast<float>(mass - static_cast<std::uint64_t>(scale.units_in_one()));
  return (logit == row_max ? 0 : logit - row_max) - log1pf(rest / scale.units_in_one());
}

}  // namespace spotweld
