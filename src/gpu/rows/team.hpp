// RowTeam, the group of threads that works on one row. A team is part of a warp for a narrow row, a
// CTA for a wider one, and a cluster of up to 16 CTAs for the widest. The portable path has no
// clusters.
//
// A row is cut into packs, which are 16-byte vectors. In each iteration, every thread of the team
// takes one pack, so thread t owns packs t, t + threads, t + 2 * threads and so on. In a cluster,
// each CTA takes an equal, contiguous range of the iterations.
//
// The team's shape fixes the order of every floating-point sum. An operator that has such a sum
// must choose its team from the width and dtype alone, so that a row gives the same bits in any
// batch.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/common.hpp"
#include "spotweld/dtype.hpp"

namespace spotweld::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr int kPackBytes = 16;

/// The number of packs that cover a row of `width` elements.
constexpr std::int64_t packs_in(std::int64_t width, DType dtype) {
  return ceil_div(width * size_of(dtype), kPackBytes);
}

/// The shape of a team, which the host chooses and turns into a launch with one_team_per_row().
struct RowTeam {
  /// Enough lanes to hold a quantization block of 32 floats with one pack each.
  static constexpr int kMinThreads = 8;
  /// A little over 512, so that widths just past a power of two fit, such as Gemma's vocabulary.
  static constexpr int kMaxThreads = 576;
  /// The most registers that a thread can have in a CTA of kMaxThreads.
  static constexpr int kMaxRegisters = 96;
  static constexpr int kMaxCtas = 16;
  /// Smaller teams share a CTA of up to this size, because an H100 starts only about 800 CTAs in a
  /// microsecond.
  static constexpr int kSharedCtaThreads = 128;

  int threads;         ///< Threads in each CTA: a power of two up to 32, or a multiple of 32.
  std::int64_t packs;  ///< Packs that each thread owns.
  int ctas = 1;        ///< CTAs in the team, which form one cluster.

  constexpr int teams_per_cta() const {
    return ctas == 1 ? std::max(kSharedCtaThreads / threads, 1) : 1;
  }

  /// Rounds `wanted` up to a valid value of `threads`, capped at kMaxThreads.
  static constexpr int legal_threads(std::int64_t wanted) {
    if (wanted <= kWarpSize) return static_cast<int>(std::bit_ceil<std::uint64_t>(wanted));
    return static_cast<int>(std::min<std::int64_t>(round_up(wanted, kWarpSize), kMaxThreads));
  }

  /// Chooses a team for a row of `packs`, aiming at `packs_per_thread`. As rows get wider, the team
  /// first adds CTAs of about `cta_threads`, up to `max_ctas`. Then its CTAs grow to kMaxThreads,
  /// and only then does each thread take more packs.
  static constexpr RowTeam covering(std::int64_t packs, int packs_per_thread, int cta_threads,
                                    int max_ctas) {
    const std::int64_t wanted = ceil_div(packs, packs_per_thread);
    const auto cluster_size = std::min<std::int64_t>(ceil_div(wanted, cta_threads), max_ctas);
    const int threads = std::max(legal_threads(ceil_div(wanted, cluster_size)), kMinThreads);
    return {threads,
            std::max<std::int64_t>(packs_per_thread, ceil_div(packs, cluster_size * threads)),
            static_cast<int>(cluster_size)};
  }
};

}  // namespace spotweld::gpu
