// With few tokens, a kernel between two matmuls has few blocks, and leaves memory idle. So on
// Hopper it gets some more, the scouts, which do nothing but prefetch its Lookahead.
#pragma once

#include <algorithm>

#include "dsa/lookahead.hpp"
#include "gpu/ptx.cuh"
#include "gpu/queue.hpp"

namespace spotweld::dsa {

/// Fewer could not keep the pace.
inline constexpr std::int64_t kMinScouts = 32, kMaxScouts = 64;

/// The grid of a kernel that has work for so many blocks. Scouts only take idle multiprocessors.
inline unsigned with_scouts(unsigned blocks, const Lookahead& ahead, const gpu::Queue& queue) {
  const std::int64_t idle = std::int64_t{queue.multiprocessors()} - blocks;
  const bool pays = queue.has_wgmma() && ahead.pieces > 0 && idle >= kMinScouts;
  return blocks + (pays ? std::min(idle, kMaxScouts) : 0);
}

/// All the work of those from block `first_scout` on, after wait_for_predecessor().
__device__ __forceinline__ void scout(const Lookahead& ahead, unsigned first_scout) {
  // Nine tenths of an H100's read rate. Any faster, and the other blocks' loads wait in a queue.
  constexpr unsigned kBytesPerCycle = 1420;
  if (threadIdx.x != 0) return;
  const unsigned scouts = gridDim.x - first_scout;
  const auto start = static_cast<unsigned>(clock());
#pragma unroll 1
  for (unsigned piece = blockIdx.x - first_scout; piece < ahead.pieces; piece += scouts) {
    const unsigned offset = piece * Lookahead::kPieceBytes;
    while (static_cast<unsigned>(clock()) - start < offset / kBytesPerCycle) {
    }
    gpu::prefetch_l2(ahead.data + offset, Lookahead::kPieceBytes);
  }
}

}  // namespace spotweld::dsa
