// The sampler's arithmetic, for every back end.
//
// Each filter keeps the tokens from some floor up, and each token has an integer mass. The kept
// masses lie end to end in the order of their columns, and a random point picks one. Nothing in
// that depends on how a row was shared out, or on which of the dropped tokens were looked at.
//
// Top-p's floor is never computed. A pick outside the nucleus rules out every token that is not
// larger, and the next is made among the rest. So each pick that is accepted has the nucleus's own
// distribution, and there are about ln(1 / p) that are not.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/mass.hpp"
#include "core/radix_select.hpp"

namespace spotweld {

/// One row's options, with their special cases resolved.
struct Rules {
  std::uint32_t top_k;  ///< 0 if off.
  float top_p;          ///< Above 0.
  float min_p;
  float temperature;  ///< Above 0, and finite.
  float sharpness;    ///< log2(e) / temperature.
  bool valid;
  bool greedy;
};

/// How likely each value of a row is, beside its largest: from 0 to 1.
class Weights {
 public:
  SPOTWELD_INLINE Weights(bool probabilities, float peak, float sharpness = kLog2E)
      : peak_(peak), scale_(sharpness), linear_(probabilities || peak == kInfinity) {
    // Probabilities take no temperature, and are scaled exactly, by a power of two. Beside +inf,
    // the scale is 0.
    const float size = at_most(at_least(peak, 0x1p-126F), 0x1p125F);
    if (linear_)
      scale_ =
          peak == kInfinity ? 0 : from_bits(bits_of(0x1p126F) - (bits_of(size) & kInfinityBits));
  }

  /// The least value that can be drawn.
  SPOTWELD_INLINE static float lowest(bool probabilities) {
    return probabilities ? just_above(0) : kLowestFinite;
  }

  /// Zero under `floor`. The NaN of infinity times 0 counts as 1.
  template <class Values>
  SPOTWELD_INLINE Values of(const Values& x, float floor) const {
    const Values scale = x.all(scale_);
    return where_at_least(
        x, floor, linear_ ? magnitude_up_to(x * scale, 1) : two_to_the((x - x.all(peak_)) * scale));
  }

  /// The least value that is `ratio` times as likely as the peak.
  SPOTWELD_INLINE float floor_at(float ratio, float temperature) const {
    if (linear_) return ratio * peak_;
    const float gap = temperature * logf(ratio);
    const float floor = peak_ + gap;
    return floor - peak_ < gap ? just_above(floor) : floor;
  }

 private:
  float peak_;
  float scale_;
  bool linear_;
};

struct alignas(8) Token {
  float value;
  std::uint32_t column;
};

/// The random point of one pick, from 0 to `mass - 1`.
SPOTWELD_INLINE std::uint64_t point_in(std::uint64_t mass, std::uint64_t random_bits) {
#ifdef __CUDA_ARCH__
  return __umul64hi(mass, random_bits);
#else
  return static_cast<std::uint64_t>(static_cast<__uint128_t>(mass) * random_bits >> 64);
#endif
}

/// Draws from the tokens from `floor` up, which top-k has left. Top-p is a share of their mass, or
/// of `whole` if that is not 0.
///
/// `tokens.weigh(weights, floor)` is the mass from a floor up, and `tokens.pick(weights, floor,
/// point)` is the token at a point of the mass that was weighed last. `random(i)` is 64 bits for
/// pick `i`.
template <class Tokens, class Random>
SPOTWELD_INLINE Token draw(Tokens& tokens, const Rules& rules, const Weights& weights, float floor,
                           std::uint64_t whole, Random random) {
  const bool has_nucleus = rules.top_p < 1;
  if (rules.min_p > 0) {
    if (has_nucleus && whole == 0) whole = tokens.weigh(weights, floor);
    floor = at_least(weights.floor_at(rules.min_p, rules.temperature), floor);
  }
  Token token{};
  for (std::uint32_t picks = 0;; ++picks) {
    const std::uint64_t mass = tokens.weigh(weights, floor);
    if (whole == 0) whole = mass;
    if (picks > 0 && static_cast<double>(mass) < rules.top_p * static_cast<double>(whole)) break;
    token = tokens.pick(weights, floor, rules.greedy ? 0 : point_in(mass, random(picks)));
    if (!has_nucleus) break;
    floor = just_above(token.value);
  }
  return token;
}

/// A logit's log-probability, from the row's mass at temperature 1.
SPOTWELD_INLINE float log_probability(float logit, float peak, std::uint64_t mass,
                                      const MassScale& scale) {
  const auto rest = static_cast<float>(mass - static_cast<std::uint64_t>(scale.units_in_one()));
  return (logit == peak ? 0 : logit - peak) - log1pf(rest / scale.units_in_one());
}

}  // namespace spotweld
