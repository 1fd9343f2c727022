// With few tokens, a kernel between two matmuls has few blocks, and leaves memory idle. So on
// Hopper it gets some more, the scouts, which do nothing but prefetch its WeightPrefetch.
#pragma once

#include <algorithm>

#include "gpu/ptx.cuh"
#include "gpu/runtime/queue.hpp"
#include "gpu/weight_prefetch.hpp"

namespace spotweld::gpu {

/// Fewer could not keep the pace.
inline constexpr std::int64_t kMinPrefetchCtas = 32, kMaxPrefetchCtas = 64;

/// The grid of a kernel that has work for so many blocks. Scouts only take idle SMs.
inline unsigned with_prefetch_ctas(unsigned blocks, const WeightPrefetch& ahead,
                                   const Queue& queue) {
  const std::int64_t idle = std::int64_t{queue.sm_count()} - blocks;
  const bool pays = queue.has_wgmma() && ahead.pieces > 0 && idle >= kMinPrefetchCtas;
  return blocks + (pays ? std::min(idle, kMaxPrefetchCtas) : 0);
}

/// All the work of those from block `first_scout` on, after pdl_wait().
__device__ __forceinline__ void prefetch_weight(const WeightPrefetch& ahead, unsigned first_scout) {
  // Nine tenths of an H100's read rate. Any faster, and the other blocks' loads wait in a queue.
  constexpr unsigned kBytesPerCycle = 1420;
  if (threadIdx.x != 0) return;
  const unsigned scouts = gridDim.x - first_scout;
  const auto start = static_cast<unsigned>(clock());
#pragma unroll 1
  for (unsigned piece = blockIdx.x - first_scout; piece < ahead.pieces; piece += scouts) {
    const unsigned offset = piece * WeightPrefetch::kPieceBytes;
    while (static_cast<unsigned>(clock()) - start < offset / kBytesPerCycle) {
    }
    prefetch_l2(ahead.data + offset, WeightPrefetch::kPieceBytes);
  }
}

}  // namespace spotweld::gpu
