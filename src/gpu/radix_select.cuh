// Runs the radix selection of core/radix_select.hpp on a CTA or a cluster.
#pragma once

#include <cstdint>

#include "core/radix_select.hpp"
#include "gpu/sm90/cluster.cuh"

namespace spotweld::gpu {

/// Finds the top-k threshold of the values held by a whole cluster, and returns it to every thread.
/// All threads must call this, each with the same `search`. `sweep(threshold, count)` must call
/// `count(value)` for each of the calling thread's values or their keys, and may skip those below
/// `threshold`.
///
/// In each round, every CTA builds a histogram in smem with atomics and adds up the histograms of
/// the cluster. Every warp then scans the totals for itself, so the outcome needs no broadcast.
template <class Sweep>
__device__ __forceinline__ float cluster_radix_select(RadixSelect search, Sweep sweep) {
  constexpr unsigned kBins = RadixSelect::kBins;
  // Three histograms rotate, because a round clears the next round's counts while slower threads
  // may still be reading the previous round's. A fourth holds the cluster's totals.
  constexpr int kBuffers = 3, kTotals = kBuffers;
  // Values outside the range go to an extra bin that is never read, which is faster than a branch.
  __shared__ alignas(16) std::uint32_t smem[kBuffers + 1][kBins + 4];
  auto& histograms = warp_uniform_smem(smem);
  const auto for_each_bin = [](auto run) {
#pragma unroll 1
    for (unsigned bin = threadIdx.x; bin < kBins; bin += blockDim.x) run(bin);
  };

  for_each_bin([&](unsigned bin) { histograms[0][bin] = 0; });
  __syncthreads();
  for (unsigned buffer = 0; !search.done();) {
    std::uint32_t* counts = histograms[buffer];
    buffer = buffer + 1 == kBuffers ? 0 : buffer + 1;
    sweep(search.threshold(), [&](auto value) { atomicAdd(counts + search.bin_of(value), 1); });
    for_each_bin([&](unsigned bin) { histograms[buffer][bin] = 0; });
    cluster_sync();
    if (gridDim.y > 1) {
      for_each_bin([&](unsigned bin) { histograms[kTotals][bin] = cluster_sum(counts[bin]); });
      __syncthreads();
      counts = histograms[kTotals];
    }

    const uint4* packs = reinterpret_cast<const uint4*>(counts) + 2 * lane_id();
    const uint4 a = packs[0], b = packs[1];
    const std::uint32_t lane_counts[kBins / kWarpSize] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    const auto [bin, rank_in_bin] = warp_search(lane_counts, search.rank());
    if (bin < kBins) {
      search.narrow_to_bin(bin, rank_in_bin, counts[bin]);
    } else {
      search.continue_below(rank_in_bin);
    }
  }
  if (gridDim.y > 1) cluster_sync();  // Other CTAs may still be reading this CTA's counts.
  return search.threshold();
}

}  // namespace spotweld::gpu
