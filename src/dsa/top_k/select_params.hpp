// The top-k of DSA, the operator select_tokens: the parameters that it passes to its back ends.
//
// The input has one score for each pool, which is a group of `pool_size` consecutive tokens (see
// indexer/indexer_params.hpp). A token's output row lists the positions in its k best pools in
// ascending order, then its tail, and then -1. The tail is the tokens after the last complete pool,
// which have no score yet. The selection is exact, and the earlier pool wins a tie.
#pragma once

#include <cstdint>

#include "core/fast_divmod.hpp"
#include "core/fault.hpp"
#include "core/matrix.hpp"
#include "core/radix_select.hpp"
#include "dsa/top_k/select.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"

namespace spotweld::dsa {

/// One token's scores and its output row.
struct TopKRow {
  Row scores, out;
  std::uint32_t pools;  ///< The complete pools that the token can see.
  std::uint32_t tail;   ///< The length of its tail, or 0 if tails are not selected.
  std::uint32_t pool_size;

  /// Ranks a NaN as infinity, so that its pool is selected and the NaN shows in the attention.
  SPOTWELD_INLINE static float nan_to_inf(float score) {
    if (score < kInfinity) return score;
    return kInfinity;
  }

  SPOTWELD_INLINE float score(std::uint32_t pool) const {
    return nan_to_inf(scores.as<float>()[pool * scores.step]);
  }

  SPOTWELD_INLINE void store(std::uint32_t column, std::int32_t position) const {
    out.as<std::int32_t>()[column * out.step] = position;
  }

  /// Writes the positions of a pool that is number `rank` among the selected ones.
  SPOTWELD_INLINE void store_pool(std::uint32_t rank, std::uint32_t pool) const {
    for (std::uint32_t i = 0; i < pool_size; ++i) {
      store(rank * pool_size + i, static_cast<std::int32_t>(pool * pool_size + i));
    }
  }

  /// Returns the value of an output column past the `selected` pools: a tail position, or -1.
  SPOTWELD_INLINE std::int32_t tail_or_padding(std::uint32_t selected, std::uint32_t column) const {
    const std::uint32_t tail_index = column - selected * pool_size;
    return tail_index < tail ? static_cast<std::int32_t>(pools * pool_size + tail_index) : -1;
  }
};

struct SelectParams {
  Matrix scores, out;
  Row positions;
  std::int64_t tokens = 0;
  std::uint32_t columns = 0;  ///< The scores in a row.
  std::int64_t limit = 0;     ///< The first position that sees more pools than there are scores.
  FastDivmod pool_size;
  std::uint32_t k = 0;      ///< The pools to select: top_k / pool_size.
  std::uint32_t width = 0;  ///< The columns of an output row.
  bool tail = false;
  FaultSink faults = {};

  /// A token that is padding, or is out of range, gets a row with no pools and no tail.
  SPOTWELD_INLINE TopKRow operator[](std::int64_t token) const {
    const std::int64_t position = positions.index_at(token);
    const bool in_range = position >= 0 && position < limit;
    const auto [pools, rest] = pool_size(in_range ? static_cast<std::uint32_t>(position + 1) : 0);
    return {scores[token], out[token], pools, tail ? rest : 0, pool_size.divisor()};
  }

  SPOTWELD_INLINE Fault fault_of(std::int64_t token) const {
    return Fault::of_index(Fault::kPosition, positions.index_at(token), limit);
  }
};

template <simd::Isa>
void select_tokens_cpu(const SelectParams& p);
void select_tokens_cuda(const SelectParams& p, const gpu::Queue& queue);

}  // namespace spotweld::dsa
