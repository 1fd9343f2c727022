// A RowTeam on the device: threadIdx.x is the place in the team, threadIdx.y the team in the block.
#pragma once

#include <cstdint>

#include "gpu/floats.cuh"
#include "gpu/launch.cuh"
#include "gpu/team.hpp"

namespace spotweld::gpu {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

inline LaunchShape one_team_per_row(const RowTeam& team, std::int64_t rows) {
  return {.grid = dim3(ceil_div(rows, team.teams_per_block())),
          .block = dim3(team.threads, team.teams_per_block())};
}

template <class Int>
__device__ __forceinline__ Int team_row() {
  return Int{blockIdx.x} * blockDim.y + threadIdx.y;
}

/// Sums over each aligned group of `lanes` lanes, a power of two. All of them get the same bits.
template <int N>
__device__ __forceinline__ Floats<N> lane_sum(Floats<N> values, unsigned lanes) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    values = values + Floats<N>::from(
                          [&](int i) { return __shfl_xor_sync(kWholeWarp, values[i], distance); });
  }
  return values;
}

/// Shared memory for one team_sum. Using each once saves the barrier that would guard its reuse.
template <int N>
struct SumScratch {
  static constexpr int kWarps = RowTeam::kMaxThreads / kWarpSize;
  Floats<N> by_warp[kWarps];
};

/// Sums N values over the team, for all of its threads.
template <int N>
__device__ __forceinline__ Floats<N> team_sum(Floats<N> values, SumScratch<N>& scratch) {
  if (blockDim.x <= kWarpSize) return lane_sum(values, blockDim.x);
  values = lane_sum(values, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) scratch.by_warp[threadIdx.x / kWarpSize] = values;
  __syncthreads();
  const unsigned warp = threadIdx.x % scratch.kWarps;
  values = warp < blockDim.x / kWarpSize ? scratch.by_warp[warp] : Floats<N>::all(0);
  return lane_sum(values, scratch.kWarps);
}

}  // namespace spotweld::gpu
