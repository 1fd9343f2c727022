#pragma once

#include <cstdint>

#include "core/radix_select.hpp"
#include "gpu/sm90/cluster.cuh"

namespace spotweld::gpu {

/// Runs a search over the values of a whole cluster, and gives every thread the floor.
/// `sweep(floor, run)` calls `run(value)` for this thread's values, or their keys. It may skip
/// those under `floor`.
template <class Sweep>
__device__ __forceinline__ float finish_search(KthSearch search, Sweep sweep) {
  constexpr unsigned kBins = KthSearch::kBins;
  // A round clears the next one's counts while others may still read the last one's.
  constexpr int kTurns = 3, kTotals = kTurns;
  // Values outside the range count in a bin that nobody reads, which is faster than a branch.
  __shared__ alignas(16) std::uint32_t memory[kTurns + 1][kBins + 4];
  auto& histograms = pinned_shared(memory);
  const auto for_each_bin = [](auto run) {
#pragma unroll 1
    for (unsigned bin = threadIdx.x; bin < kBins; bin += blockDim.x) run(bin);
  };

  for_each_bin([&](unsigned bin) { histograms[0][bin] = 0; });
  __syncthreads();
  for (unsigned turn = 0; !search.done();) {
    std::uint32_t* counts = histograms[turn];
    turn = turn + 1 == kTurns ? 0 : turn + 1;
    sweep(search.floor(), [&](auto value) { atomicAdd(counts + search.bin_of(value), 1); });
    for_each_bin([&](unsigned bin) { histograms[turn][bin] = 0; });
    cluster_sync();
    if (gridDim.y > 1) {
      for_each_bin([&](unsigned bin) { histograms[kTotals][bin] = sum_over_blocks(counts[bin]); });
      __syncthreads();
      counts = histograms[kTotals];
    }

    const uint4* packs = reinterpret_cast<const uint4*>(counts) + 2 * lane_id();
    const uint4 a = packs[0], b = packs[1];
    const std::uint32_t mine[kBins / kWarpSize] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    const auto [bin, within] = warp_search(mine, search.rank());
    if (bin < kBins) {
      search.landed_in(bin, within, counts[bin]);
    } else {
      search.landed_below(within);
    }
  }
  if (gridDim.y > 1) cluster_sync();  // The others may still be reading this block's counts.
  return search.floor();
}

}  // namespace spotweld::gpu
