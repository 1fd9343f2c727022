// How a kernel numbers its work, when the lengths of the sequences are only on the device.
#pragma once

#include <algorithm>

#include "attention/work_tile.cuh"

namespace spotweld::fmha {

/// Finds the sequence that a piece of work belongs to, when the pieces of all the sequences are
/// numbered in a row. It reads 32 sequences at a time and never goes back, so the numbers that it
/// is asked for must not decrease. The whole warp must make each call.
class SequenceSearch {
 public:
  struct Found {
    Sequence sequence;  ///< It has no queries if the number is past the last piece.
    unsigned piece;     ///< Counted from the sequence's first.
  };

  /// `count(sequence)` is the number of pieces of a sequence that has queries.
  template <class Count>
  __device__ __forceinline__ Found find(const Params& p, unsigned number, Count count) {
#pragma unroll 1
    for (; first_ < p.num_sequences; first_ += gpu::kWarpSize) {
      const int index = first_ + gpu::lane_id();
      const Sequence mine = index < p.num_sequences ? p.sequence(index) : Sequence();
      const unsigned pieces[] = {mine.queries > 0 ? static_cast<unsigned>(count(mine)) : 0};
      const auto [lane, piece] = gpu::warp_search(pieces, number - pieces_before_);
      if (lane < gpu::kWarpSize) {
        const auto from = [lane = lane](int value) {
          return __shfl_sync(gpu::kFullMask, value, lane);
        };
        return {{from(mine.index), from(mine.first_query), from(mine.queries), from(mine.first_key),
                 from(mine.keys)},
                piece};
      }
      pieces_before_ = number - piece;
    }
    return {};
  }

 private:
  int first_ = 0;
  unsigned pieces_before_ = 0;  ///< Those of the sequences before `first_`.
};

/// The order of a prefill's work tiles, which have kRows rows each.
///
/// Under a causal mask the last queries cost most. They go first, so that the cheap tiles even out
/// the end. Doing that over all the heads at once would read more keys than L2 holds, so the heads
/// are cut into sections that run one after another. A batched tensor's sequences count as more
/// heads, and packed sequences run one after another too.
template <int kRows>
class PrefillOrder {
 public:
  /// The number of work tiles. For packed sequences it is an upper bound.
  static unsigned count(const Params& p) {
    const std::int64_t tiles = tiles_per_head(p, p.max_queries);
    if (!p.cu_seqlens_q) return tiles * p.num_sequences * p.kv_heads;
    return (tiles + std::min(p.num_sequences, p.max_queries / kMaxDecodeQueries) - 1) * p.kv_heads;
  }

  /// True if the host can tell that no tile costs more than the one before it.
  static bool is_sorted_by_cost(const Params& p) {
    if (p.cu_seqlens_q || p.key_lengths || p.key_starts) return false;
    const unsigned heads = p.num_sequences * p.kv_heads;
    return !is_masked(p) ||
           section_heads(p, heads, tiles_per_head(p, p.max_queries), p.max_keys) == heads;
  }

  /// The whole warp must call this, with numbers that do not decrease.
  __device__ __forceinline__ WorkTile find(const Params& p, unsigned number) {
    Sequence sequence{.queries = p.max_queries, .keys = p.max_keys};
    unsigned heads = p.num_sequences * p.kv_heads;
    if (p.cu_seqlens_q) {
      const auto found = search_.find(p, number, [&](const Sequence& s) {
        return is_prefill(s) ? tiles_per_head(p, s.queries) * p.kv_heads : 0;
      });
      sequence = found.sequence, number = found.piece, heads = p.kv_heads;
    }
    const unsigned tiles = tiles_per_head(p, sequence.queries);
    if (number >= heads * tiles) return {};

    const unsigned width = is_masked(p) ? section_heads(p, heads, tiles, sequence.keys) : 1;
    const unsigned first_head = number < width * tiles ? 0 : number / (width * tiles) * width;
    const unsigned in_section = number - first_head * tiles, left = min(width, heads - first_head);
    const unsigned head = first_head + in_section % left, tile = tiles - 1 - in_section / left;
    if (!p.cu_seqlens_q) sequence = p.sequence(head / p.kv_heads);
    return {sequence, static_cast<int>(head % p.kv_heads), static_cast<int>(tile * kRows)};
  }

 private:
  SPOTWELD_INLINE static bool is_masked(const Params& p) { return p.window_right < kTokenLimit; }

  SPOTWELD_INLINE static unsigned tiles_per_head(const Params& p, int queries) {
    return ceil_div(queries * p.group.divisor(), kRows);
  }

  /// A section has the heads whose keys and values fit in L2, but at least enough tiles for several
  /// waves. Neither limit changes a result.
  SPOTWELD_INLINE static unsigned section_heads(const Params& p, unsigned heads, unsigned tiles,
                                                int keys) {
    constexpr unsigned kCachedElements = 8 << 20, kMinTiles = 768;
    if (heads * tiles < 2 * kMinTiles) return heads;
    const unsigned fitting = kCachedElements / (p.qk_dim + p.v_dim) / std::max(keys, 1);
    const unsigned sections = std::max(heads / std::max(fitting, ceil_div(kMinTiles, tiles)), 1U);
    return ceil_div(heads, sections);
  }

  SequenceSearch search_;
};

}  // namespace spotweld::fmha
