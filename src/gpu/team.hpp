// How threads share a row.
//
// A row is cut into 16-byte packs, which a team of threads takes in turn: thread t has packs t,
// t + threads, t + 2 * threads and so on. The team depends on the width and dtype alone. It fixes
// the order of every sum, and so a row's bits, whatever the batch, strides or alignment.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/common.hpp"
#include "spotweld/dtype.hpp"

namespace spotweld::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr int kPackBytes = 16;

struct RowTeam {
  /// Enough lanes to hold the widest quantization block, 32 floats.
  static constexpr int kMinThreads = 8;
  static constexpr int kMaxThreads = 512;
  /// Teams of a warp or less fill a block of this size. A larger team is a block by itself.
  static constexpr int kSharedBlockThreads = 128;

  int threads;         ///< A power of two up to a warp, or whole warps.
  std::int64_t packs;  ///< For each thread.

  constexpr int teams_per_block() const {
    return threads <= kWarpSize ? kSharedBlockThreads / threads : 1;
  }

  static RowTeam for_row(std::int64_t width, DType dtype) {
    const std::int64_t packs = ceil_div(width * size_of(dtype), kPackBytes);
    if (packs <= kWarpSize) {
      const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(packs)));
      return {std::max(lanes, kMinThreads), 1};
    }
    const int each = packs <= 2 * kMaxThreads ? 2 : 4;
    const auto threads =
        std::min<std::int64_t>(round_up(ceil_div(packs, each), kWarpSize), kMaxThreads);
    return {static_cast<int>(threads), ceil_div(packs, threads)};
  }
};

}  // namespace spotweld::gpu
