#pragma once

#include <cstdint>

#include "core/selection.hpp"
#include "gpu/cluster.cuh"

namespace spotweld::gpu {

/// Runs a search over the values of a whole cluster, and gives every thread the floor.
/// `sweep(floor, run)` calls `run(value)` for this thread's values, or their keys. It may skip
/// those under `floor`.
template <class Sweep>
__device__ __forceinline__ float finish_search(KthSearch search, Sweep sweep) {
  constexpr unsigned kBins = KthSearch::kBins;
  constexpr int kEach = kBins / kWarpSize;
  __shared__ std::uint32_t in_block[kBins];
  __shared__ alignas(16) std::uint32_t in_cluster[kWarpSize][kEach];

  while (!search.done()) {
    for (unsigned bin = threadIdx.x; bin < kBins; bin += blockDim.x) in_block[bin] = 0;
    __syncthreads();
    sweep(search.floor(), [&](auto value) {
      if (const unsigned bin = search.bin_of(value); bin < kBins) atomicAdd(&in_block[bin], 1);
    });
    sync_cluster();
    for (unsigned bin = threadIdx.x; bin < kBins; bin += blockDim.x) {
      in_cluster[bin / kEach][bin % kEach] = sum_over_blocks(in_block[bin]);
    }
    sync_cluster();

    const auto [bin, within] = warp_land(in_cluster[this_lane()], search.rank());
    if (bin < kBins) {
      search.landed_in(bin, within, in_cluster[bin / kEach][bin % kEach]);
    } else {
      search.landed_below(within);
    }
  }
  return search.floor();
}

}  // namespace spotweld::gpu
