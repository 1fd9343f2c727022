// What select_tokens' entry point hands to its back ends.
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

/// One token's part of a call.
struct Candidates {
  Row scores, out;
  std::uint32_t pools;  ///< The complete ones that it sees.
  std::uint32_t tail;   ///< The tokens after those that it selects.
  std::uint32_t pool_size;

  /// A NaN becomes infinity, so that it is chosen and shows in the result.
  SPOTWELD_INLINE static float ranked(float score) {
    if (score < kInfinity) return score;
    return kInfinity;
  }

  SPOTWELD_INLINE float score(std::uint32_t pool) const {
    return ranked(scores.as<float>()[pool * scores.step]);
  }

  SPOTWELD_INLINE void put(std::uint32_t place, std::int32_t position) const {
    out.as<std::int32_t>()[place * out.step] = position;
  }

  /// As number `rank` of the chosen ones.
  SPOTWELD_INLINE void put_pool(std::uint32_t rank, std::uint32_t pool) const {
    for (std::uint32_t i = 0; i < pool_size; ++i) {
      put(rank * pool_size + i, static_cast<std::int32_t>(pool * pool_size + i));
    }
  }

  /// What goes at a place past so many `chosen` pools.
  SPOTWELD_INLINE std::int32_t after(std::uint32_t chosen, std::uint32_t place) const {
    const std::uint32_t extra = place - chosen * pool_size;
    return extra < tail ? static_cast<std::int32_t>(pools * pool_size + extra) : -1;
  }
};

struct SelectParams {
  Matrix scores, out;
  Row positions;
  std::int64_t tokens = 0;
  std::uint32_t columns = 0;
  std::int64_t limit = 0;  ///< The first position that has more pools than there are scores.
  FastDivmod pool_size;
  std::uint32_t k = 0;  ///< In pools.
  std::uint32_t width = 0;
  bool tail = false;
  FaultSink faults = {};

  SPOTWELD_INLINE Candidates operator[](std::int64_t token) const {
    const std::int64_t position = positions.index_at(token);
    const bool sees = position >= 0 && position < limit;
    const auto [pools, rest] = pool_size(sees ? static_cast<std::uint32_t>(position + 1) : 0);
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
