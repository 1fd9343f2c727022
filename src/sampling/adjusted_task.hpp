// What the general sampler does with one row, shared by the CPU and the GPU.
//
//   1. For log-probabilities, it sums the masked row and lists its likeliest tokens.
//   2. It loads the adjusted row, and finds the top-k threshold.
//   3. A distribution needs top-p's threshold too, which a draw never computes. Bisection finds it.
//   4. It writes the distribution, tests a draft against it, or calls draw().
//
// A draft x that was drawn from q is accepted with probability p(x) / q(x), where p is the row's
// distribution. Otherwise a token is drawn from max(p - q, 0) (Leviathan et al., 2023). Without q,
// a token is drawn from p, and x is accepted if it is that token, which is the same rule for a q
// that is certain of x.
//
// Tokens has the methods that draw() needs, and these. On a GPU, every thread of a cluster makes
// each call and gets the same result.
//
//   load(edit)                 Calls `edit(AdjustedRow&)`, reads that row, and returns its maximum.
//   value_at(column)
//   top_k_threshold(k, lowest, row_max)
//   largest_below(value)       The largest of the row's values that are below this one.
//   for_each_best(n, visit)    Calls `visit(rank, token)` for the n largest tokens, with the lower
//                              column first among equals. A value of -inf means that none is left.
//   store(out, make)           Writes `make(first_column, values)` for each chunk of the row.
//   leads()                    True in the one thread that should write a row's scalar results.
#pragma once

#include <cstdint>

#include "core/elements.hpp"
#include "sampling/adjusted_params.hpp"

namespace spotweld {

/// Returns the largest value v for which the tokens at or above v hold at least top_p of the mass
/// at or above `low`. These are the tokens that draw() accepts.
///
/// The answer stays from `low` to `high`. When a step of the bisection passes no token, few are
/// left between the two, and `high` moves down to the next.
template <class Tokens>
SPOTWELD_INLINE float nucleus_threshold(Tokens& tokens, const RowOptions& options,
                                        const TokenWeights& weights, float low, float row_max) {
  constexpr float kMassless = 0x1p-52F;  // A smaller weight rounds to 0 in fixed point.
  const double needed = options.top_p * static_cast<double>(tokens.sum_mass(weights, low));
  low = at_least(weights.min_p_threshold(kMassless, options.temperature), low);
  for (float high = row_max;; high = tokens.largest_below(high)) {
    std::uint64_t mass = tokens.sum_mass(weights, high), previous_mass = 0;
    if (static_cast<double>(mass) >= needed) return high;
    while (mass != previous_mass) {
      const float middle = weights.midpoint(low, high);
      previous_mass = mass;
      mass = tokens.sum_mass(weights, middle);
      if (static_cast<double>(mass) >= needed) {
        low = middle;
      } else {
        high = middle;
      }
    }
  }
}

/// What a task knows of its request. A GPU keeps it in smem, to spare registers.
struct RequestState {
  Request request;
  OptionValue values[kOptionsWithPenalties];
  RowOptions options;  ///< The resolved form of `values`.

  // Of the masked row, at temperature 1. Only the thread that leads writes and reads these.
  float raw_max;
  std::uint64_t raw_mass;
};

template <class Tokens>
class AdjustedTask {
 public:
  SPOTWELD_INLINE AdjustedTask(const AdjustedParams& p, RequestState& state, Tokens& tokens)
      : p_(p), state_(state), request_(state.request), options_(state.options), tokens_(tokens) {}

  SPOTWELD_INLINE void run() {
    const RowIndex& row = request_.own_row;
    if (p_.verifies() && row.along[0] > 0 && p_.draft_at(row, row.along[0] - 1) < 0) return;
    if (p_.logprob) examine_masked_row();

    const float row_max = load_adjusted_row();
    if (const Fault::Kind fault = p_.fault_in(state_.values, options_, row_max)) return fail(fault);
    const TokenWeights weights(p_.probabilities, row_max, options_.exp2_scale);
    const std::uint32_t k = options_.top_k;
    const float threshold = k == 0   ? p_.lowest()
                            : k == 1 ? row_max
                                     : tokens_.top_k_threshold(k, p_.lowest(), row_max);

    const int draft = p_.draft_probs && !options_.greedy ? p_.draft_at(row, row.along[0]) : -1;
    if (!p_.draws() || draft >= 0) {
      const Distribution target = distribution(weights, threshold, row_max);
      if (!p_.draws()) return store(target, options_.greedy ? first_kept(target) : -1);
      if (accept_or_replace(draft, target)) return;
      load_adjusted_row();
    }
    const auto random = [&](std::uint32_t pick) { return random_bits(pick); };
    write_token(draw(tokens_, options_, weights, threshold, 0, random).column);
  }

 private:
  using Chunk = typename Tokens::Chunk;

  // draw() counts its picks from 0, and never gets this far.
  static constexpr std::uint32_t kAcceptancePick = 1 << 19, kReplacementPick = kAcceptancePick + 1;

  SPOTWELD_INLINE std::uint64_t random_bits(std::uint32_t pick) const {
    return p_.random_bits(request_, state_.values, pick);
  }

  SPOTWELD_INLINE float load_adjusted_row() {
    return tokens_.load([&](AdjustedRow& row) { row = p_.adjusted_row(request_, state_.values); });
  }

  SPOTWELD_INLINE void examine_masked_row() {
    const float row_max = tokens_.load([&](AdjustedRow& row) { row = p_.masked_row(request_); });
    const auto write = [&](int rank, std::int64_t id, float logprob) {
      if (!tokens_.leads()) return;
      p_.top_ids[request_.own_row].set_index(rank, id);
      set_value(p_.top_logprobs[request_.own_row], rank, logprob);
    };
    if (!(row_max >= p_.lowest())) {
      for (int rank = 0; rank < p_.top_count; ++rank) write(rank, -1, from_bits(kNanBits));
      return;
    }
    const std::uint64_t mass = p_.raw_mass(tokens_, row_max);
    if (tokens_.leads()) state_.raw_max = row_max, state_.raw_mass = mass;
    if (p_.top_count == 0) return;
    tokens_.for_each_best(p_.top_count, [&](int rank, const Token& token) {
      write(rank, token.value == -kInfinity ? -1 : std::int64_t{token.column},
            log_probability(token.value, row_max, mass, p_.scale));
    });
  }

  /// Applies top-p and min-p to the tokens at or above `threshold`.
  SPOTWELD_INLINE Distribution distribution(const TokenWeights& weights, float threshold,
                                            float row_max) {
    if (options_.top_p < 1) {
      threshold = nucleus_threshold(tokens_, options_, weights, threshold, row_max);
    }
    if (options_.min_p > 0) {
      threshold =
          at_least(weights.min_p_threshold(options_.min_p, options_.temperature), threshold);
    }
    const auto mass = static_cast<float>(tokens_.sum_mass(weights, threshold));
    return {weights, threshold, options_.greedy ? 1 : p_.scale.units_in_one() / mass};
  }

  /// The first column that `target` keeps. Its mass must be the last that was summed.
  SPOTWELD_INLINE int first_kept(const Distribution& target) {
    return static_cast<int>(tokens_.pick(target.weights, target.threshold, 0).column);
  }

  /// Writes the row's probabilities or logits. Unless `only` is -1, no other column is kept.
  SPOTWELD_INLINE void store(const Distribution& target, int only) {
    tokens_.store(p_.processed[request_.own_row], [&](int first, typename Chunk::Values x) {
      if (only >= 0) {
        x = Chunk::map(x,
                       [&](int i, float value) { return first + i == only ? value : -kInfinity; });
      }
      if (p_.task == SamplingTask::kProbabilities) return target.of(x);
      return Chunk::map(
          x, [threshold = target.threshold, temperature = options_.temperature](int, float logit) {
            return logit >= threshold ? logit / temperature : -kInfinity;
          });
    });
  }

  /// Tests a draft, and writes it or its replacement. Returns false if neither can be written,
  /// because the draft's probabilities are nowhere below the target's.
  SPOTWELD_INLINE bool accept_or_replace(int draft, const Distribution& target) {
    const float chance = target.of(Chunk::Values::all(tokens_.value_at(draft)))[0];
    const float drafted_chance = value_at(p_.draft_probs[request_.own_row], draft);
    const double uniform = static_cast<double>(random_bits(kAcceptancePick) >> 11) * 0x1p-53;
    if (chance > 0 && uniform * drafted_chance < chance) return write_token(draft), true;

    const float largest = tokens_.load([&](AdjustedRow& row) {
      row.draft_probs = p_.draft_probs[request_.own_row];
      row.target = target;
    });
    if (is_nan(largest)) return fail(Fault::kNanDraftProbs), true;
    const float lowest = TokenWeights::lowest(true);
    if (largest < lowest) return false;
    const TokenWeights weights(true, largest);
    const std::uint64_t mass = tokens_.sum_mass(weights, lowest);
    write_token(
        tokens_.pick(weights, lowest, point_in(mass, random_bits(kReplacementPick))).column);
    return true;
  }

  SPOTWELD_INLINE void write_token(std::uint32_t column) const {
    if (!tokens_.leads()) return;
    const SampleOutputs outputs = p_.outputs_of(request_);
    if (!p_.logprob) return outputs.write(column, true);
    const Token raw{value_at(p_.logits[request_.own_row], column), column};
    outputs.write_token(raw, state_.raw_max, state_.raw_mass, p_.scale);
  }

  SPOTWELD_INLINE void fail(Fault::Kind kind) {
    if (!p_.draws()) store({}, -1);
    if (!tokens_.leads()) return;
    if (p_.verifies()) return p_.ids[request_.own_row].set_index(0, -std::int64_t{kind});
    if (p_.draws()) p_.outputs_of(request_).write_invalid();
    if (!p_.valid) p_.faults.report({.kind = kind, .value = p_.first_row + request_.number});
  }

  const AdjustedParams& p_;
  RequestState& state_;
  const Request& request_;
  const RowOptions& options_;
  Tokens& tokens_;
};

}  // namespace spotweld
