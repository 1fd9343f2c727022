// A row of logits with its bias, penalties and mask applied. The adjusted values are never stored
// in global memory: each back end computes them, a chunk of columns at a time, with read().
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "sampling/draw.hpp"

namespace spotweld {

inline constexpr int kTokensPerMaskWord = 32;

struct Penalties {
  float repetition = 1;
  float frequency = 0;
  float presence = 0;

  SPOTWELD_INLINE float apply(float logit, std::uint32_t count, bool in_prompt) const {
    const float repeated = logit > 0 ? logit / repetition : logit * repetition;
    const float generated = repeated - frequency * static_cast<float>(count) - presence;
    return count != 0 ? generated : in_prompt ? repeated : logit;
  }
};

/// Maps a row's values to the probabilities with which they are drawn. By default it keeps none.
struct Distribution {
  TokenWeights weights{false, 0};
  float threshold = from_bits(kNanBits);  ///< The smallest value that the filters keep.
  float normalizer = 0;                   ///< The reciprocal of the kept weights' sum.

  template <class Values>
  SPOTWELD_INLINE Values of(const Values& x) const {
    return weights.of(x, threshold) * x.all(normalizer);
  }
};

/// The operands of one row. All but `logits` may be absent.
struct AdjustedRow {
  Row logits = {}, token_mask = {}, logit_bias = {}, token_counts = {}, prompt_mask = {};
  Penalties penalties = {};

  /// The first `earlier_drafts` of these ids count as generated.
  Row draft_ids = {};
  int earlier_drafts = 0;

  /// If present, the row reads as what a rejected draft leaves to draw from: `target`'s
  /// probabilities less these, or 0 where that is negative.
  Row draft_probs = {};
  Distribution target = {};

  /// Returns the values of a chunk of columns. Those past the end of the row cannot be drawn.
  ///
  /// A Chunk is `count` columns, at most Chunk::kSize, from `first`, which is a multiple of that
  /// size. `chunk.fetch(row)` starts to load them, and `Chunk::widen(fetched, dtype)` converts them
  /// to floats. A fetched int32 is the bits of a float. `Chunk::map(x, make)` replaces each element
  /// with `make(i, x[i])`.
  template <class Chunk>
  SPOTWELD_INLINE typename Chunk::Values read(const Chunk& chunk) const {
    constexpr std::uint32_t kAll = ~0U >> (kTokensPerMaskWord - Chunk::kSize);
    const auto fetch = [&](const Row& row) {
      return row ? chunk.fetch(row) : Chunk::Values::all(0);
    };
    const auto mask_word = [&](const Row& mask, std::uint32_t if_absent) {
      if (!mask) return if_absent;
      return mask.as<std::uint32_t>()[chunk.first / kTokensPerMaskWord * mask.step];
    };
    // Nothing uses a load until all have started, so that on a GPU their latencies overlap.
    const auto raw = chunk.fetch(logits), bias = fetch(logit_bias), counts = fetch(token_counts);
    const std::uint32_t allowed_word = mask_word(token_mask, ~0U);
    const std::uint32_t prompt_word = mask_word(prompt_mask, 0);

    const int shift = static_cast<int>(chunk.first % kTokensPerMaskWord);
    const std::uint32_t allowed = allowed_word >> shift & kAll >> (Chunk::kSize - chunk.count);
    auto x = Chunk::widen(raw, logits.dtype);
    if (logit_bias) x = x + Chunk::widen(bias, logit_bias.dtype);
    if (token_counts || prompt_mask) x = penalize(chunk, x, counts, prompt_word >> shift & kAll);
    if (allowed != kAll) {
      x = Chunk::map(x, [&](int i, float value) { return allowed >> i & 1 ? value : -kInfinity; });
    }
    if (!draft_probs) return x;
    const auto drafted = Chunk::widen(chunk.fetch(draft_probs), draft_probs.dtype);
    return positive_part(target.of(x) - positive_part(drafted));
  }

 private:
  template <class Chunk, class Values>
  SPOTWELD_INLINE Values penalize(const Chunk& chunk, const Values& x, const Values& fetched_counts,
                                  std::uint32_t in_prompt) const {
    std::uint32_t counts[Chunk::kSize];
    __builtin_memcpy(counts, &fetched_counts, sizeof counts);
    std::uint32_t any = in_prompt;
    for (std::uint32_t& count : counts) any |= count = count >> 31 ? 0 : count;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int draft = 0; draft < earlier_drafts; ++draft) {
      const auto place = static_cast<std::uint64_t>(draft_ids.index_at(draft)) - chunk.first;
      if (place >= Chunk::kSize) continue;
      any = 1;
      for (int i = 0; i < Chunk::kSize; ++i) counts[i] += i == static_cast<int>(place);
    }
    if (any == 0) return x;
    return Chunk::map(x, [&](int i, float logit) {
      return penalties.apply(logit, counts[i], in_prompt >> i & 1);
    });
  }
};

}  // namespace spotweld
