// The parameters and back ends of the general sampler. It serves every call but a plain draw: one
// with adjustments or top log-probabilities, a distribution, and the verification of a draft.
#pragma once

#include <cstdint>

#include "sampling/adjusted_row.hpp"
#include "sampling/sampling_params.hpp"

namespace spotweld {

enum class SamplingTask : std::uint8_t { kDraw, kProbabilities, kLogits, kVerify };

/// The penalties' places among a request's option values, after those of Option::Name.
enum PenaltyName : std::uint8_t {
  kRepetitionPenalty = Option::kCount,
  kFrequencyPenalty,
  kPresencePenalty,
  kOptionsWithPenalties,
};

/// In SamplingTask::kVerify, grid axis 0 is the position in the draft, and axis 1 is the sequence.
struct AdjustedParams : SamplingParams {
  SamplingTask task = SamplingTask::kDraw;
  Rows token_mask, logit_bias, token_counts, prompt_mask;
  Option penalties[kOptionsWithPenalties - kRepetitionPenalty];

  int top_count = 0;
  Rows top_ids, top_logprobs;
  Rows processed;  ///< The result of kProbabilities and kLogits.

  Rows draft_ids, draft_probs, accepted;
  Rows acceptable;  ///< If present, gets the number of drafts that pass their own test.

  SPOTWELD_INLINE bool verifies() const { return task == SamplingTask::kVerify; }
  SPOTWELD_INLINE bool draws() const { return task == SamplingTask::kDraw || verifies(); }

  SPOTWELD_INLINE OptionValue read_option(int name, const Request& request) const {
    const Option& option =
        name < Option::kCount ? options[name] : penalties[name - kRepetitionPenalty];
    return option.read(option.rows[request.own_row]);
  }

  /// The row whose softmax gives the log-probabilities.
  SPOTWELD_INLINE AdjustedRow masked_row(const Request& request) const {
    return {.logits = logits[request.own_row], .token_mask = token_mask[request.own_row]};
  }

  SPOTWELD_INLINE AdjustedRow adjusted_row(const Request& request,
                                           const OptionValue* values) const {
    const RowIndex& row = request.own_row;
    return {.logits = logits[row],
            .token_mask = token_mask[row],
            .logit_bias = logit_bias[row],
            .token_counts = token_counts[row],
            .prompt_mask = prompt_mask[row],
            .penalties = {values[kRepetitionPenalty].real, values[kFrequencyPenalty].real,
                          values[kPresencePenalty].real},
            .draft_ids = draft_ids[row],
            .earlier_drafts = verifies() ? static_cast<int>(row.along[0]) : 0};
  }

  /// Why a request has no token to draw, or Fault::kNone if it has one.
  SPOTWELD_INLINE Fault::Kind fault_in(const OptionValue* values, const RowOptions& resolved,
                                       float row_max) const {
    const float repetition = values[kRepetitionPenalty].real;
    if (!(repetition > 0 && is_finite(repetition))) return Fault::kRepetitionPenalty;
    if (!is_finite(values[kFrequencyPenalty].real)) return Fault::kFrequencyPenalty;
    if (!is_finite(values[kPresencePenalty].real)) return Fault::kPresencePenalty;
    if (can_draw(resolved, row_max)) return Fault::kNone;
    const Fault::Kind kind = why_undrawable(values, row_max);
    if (kind == Fault::kNanLogits && logit_bias) return Fault::kNanBiasedLogits;
    return kind == Fault::kNoLogit && (logit_bias || token_mask) ? Fault::kNoAllowedLogit : kind;
  }

  /// The draft that a row of logits tests. It is -1 for the last row, for padding, and for an id
  /// that is out of range.
  SPOTWELD_INLINE int draft_at(const RowIndex& sequence, std::int64_t position) const {
    if (position + 1 == grid.extent[0]) return -1;
    const std::int64_t id = draft_ids[sequence].index_at(position);
    return id >= 0 && id < grid.width ? static_cast<int>(id) : -1;
  }

  /// The random bits of a request's pick. A draft may have been drawn with the same key, so each
  /// position of a verification has its own range of picks, apart from those of a draw.
  SPOTWELD_INLINE std::uint64_t random_bits(const Request& request, const OptionValue* values,
                                            std::uint32_t pick) const {
    constexpr int kPickBits = 20;
    RandomStream random = stream(request, values);
    if (verifies()) {
      if (subsequence_per_row) random.subsequence = request.own_row.along[1];
      pick += static_cast<std::uint32_t>(request.own_row.along[0] + 1) << kPickBits;
    }
    return random.bits(pick);
  }

  /// The second step of a verification. The first has left in `ids` the token that each position
  /// would give if it were reached, or else its fault's kind, negated. A position gives its draft
  /// only by accepting it, so the sequence ends at the first that gives anything else.
  SPOTWELD_INLINE void end_at_first_rejection(std::int64_t sequence) const {
    std::int64_t kept = 0, passed = 0;
    bool is_reached = true, is_drafted = true;
    for (std::int64_t position = 0; position < grid.extent[0]; ++position) {
      const RowIndex row{position, sequence, 0};
      if (position + 1 < grid.extent[0]) {
        const std::int64_t given = draft_ids[row].index_at(position);
        faults.report(Fault::of_index(Fault::kDraftId, given, grid.width));
      }
      const std::int64_t id = is_drafted ? ids[row].index_at(0) : -1;
      if (is_reached && id < 0) {
        faults.report({.kind = static_cast<Fault::Kind>(-id), .value = sequence});
      }
      ids[row].set_index(0, !is_reached ? -1 : id < 0 ? 0 : id);

      const int draft = draft_at(row, position);
      is_drafted = is_drafted && draft >= 0;
      const bool passes = is_drafted && id == draft;
      is_reached = is_reached && passes;
      passed += passes;
      kept += is_reached;
    }
    const RowIndex row{0, sequence, 0};
    accepted[row].set_index(0, kept);
    if (acceptable) acceptable[row].set_index(0, passed);
  }
};

template <simd::Isa>
void sample_adjusted_cpu(const AdjustedParams& p);

void sample_adjusted_cuda(const AdjustedParams& p, const gpu::Queue& queue);

}  // namespace spotweld
