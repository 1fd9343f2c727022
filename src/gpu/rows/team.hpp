// How threads share a row.
//
// A row is cut into 16-byte packs, which a team of threads takes in turn: thread t has packs t,
// t + threads, t + 2 * threads and so on. A team that spans a cluster gives each block an equal
// run of those turns. The team fixes the order of every floating-point sum, so an operator that has
// one must choose its team from the width and dtype alone.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/common.hpp"
#include "spotweld/dtype.hpp"

namespace spotweld::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr int kPackBytes = 16;

constexpr std::int64_t packs_in(std::int64_t width, DType dtype) {
  return ceil_div(width * size_of(dtype), kPackBytes);
}

struct RowTeam {
  /// Enough lanes to hold the widest quantization block, 32 floats.
  static constexpr int kMinThreads = 8;
  /// A little over 512, so that widths just past a power of two, such as Gemma's vocabulary, fit.
  static constexpr int kMaxThreads = 576;
  /// The most that each of so many threads can have.
  static constexpr int kMaxRegisters = 96;
  static constexpr int kMaxBlocks = 16;
  /// Small teams share a block of this size, as an H100 starts only about 800 blocks a microsecond.
  static constexpr int kSharedBlockThreads = 128;

  int threads;         ///< In each block: a power of two up to a warp, or whole warps.
  std::int64_t packs;  ///< For each thread.
  int blocks = 1;

  constexpr int teams_per_block() const {
    return blocks == 1 ? std::max(kSharedBlockThreads / threads, 1) : 1;
  }

  /// The fewest threads that a team can have, if it is to have `wanted`, or else kMaxThreads.
  static constexpr int legal_threads(std::int64_t wanted) {
    if (wanted <= kWarpSize) return static_cast<int>(std::bit_ceil<std::uint64_t>(wanted));
    return static_cast<int>(std::min<std::int64_t>(round_up(wanted, kWarpSize), kMaxThreads));
  }

  /// A team for a row of `packs`, with `each` of them to a thread. It has blocks of about
  /// `block_threads` until there are `max_blocks`. Then the blocks grow, and at last `each` does.
  static constexpr RowTeam covering(std::int64_t packs, int each, int block_threads,
                                    int max_blocks) {
    const std::int64_t wanted = ceil_div(packs, each);
    const auto blocks = std::min<std::int64_t>(ceil_div(wanted, block_threads), max_blocks);
    const int threads = std::max(legal_threads(ceil_div(wanted, blocks)), kMinThreads);
    return {threads, std::max<std::int64_t>(each, ceil_div(packs, blocks * threads)),
            static_cast<int>(blocks)};
  }
};

}  // namespace spotweld::gpu
