// The building blocks of a prefix sum over the warps and CTAs of a cluster.
#pragma once

#include <cstdint>

#include "gpu/sm90/cluster.cuh"

namespace spotweld::gpu {

/// All-gathers one value from each warp of a CTA, or from each CTA of a cluster, into the lanes of
/// every warp. A warp_sum() over all the lanes then gives the total, and one over the lower lanes
/// gives an exclusive prefix. Each CTA must be a single team.
///
/// Every thread constructs one before cluster_arrive_after_init(), and may then make any number of
/// calls. Each level alternates between two buffers. That is enough because a call cannot finish
/// without every thread, so no thread gets two calls ahead of one that is still reading.
class ClusterScan {
 public:
  __device__ __forceinline__ ClusterScan() {
    if (threadIdx.x != 0) return;
    for (auto& mailbox : smem().by_cta) mailbox.init();
  }

  /// Every thread of the CTA calls this with its warp's value. Lane `i` gets the value of warp `i`,
  /// or 0 if there is no such warp.
  __device__ __forceinline__ std::uint64_t by_warp(std::uint64_t value) {
    std::uint64_t* slots = smem().by_warp[cta_calls_++ % 2];
    if (lane_id() == 0) slots[warp_id()] = value;
    __syncthreads();
    return lane_id() < warps_in_cta() ? slots[lane_id()] : 0;
  }

  /// Every thread of the cluster calls this with its CTA's value. Lane `i` gets the value of CTA
  /// `i`, or 0 if there is no such CTA. A __syncthreads() must separate two calls.
  __device__ __forceinline__ std::uint64_t by_cta(std::uint64_t value) {
    if (gridDim.y == 1) return lane_id() == 0 ? value : 0;
    const unsigned call = cluster_calls_++;
    auto& mailbox = smem().by_cta[call % 2];
    if (threadIdx.x < gridDim.y) mailbox.send(threadIdx.x, blockIdx.y, value);
    if (threadIdx.x == 0) mailbox.expect(gridDim.y);
    const std::uint64_t* slots = mailbox.receive(call / 2);
    return lane_id() < gridDim.y ? slots[lane_id()] : 0;
  }

 private:
  struct SharedStorage {
    std::uint64_t by_warp[2][kWarpSize];
    ClusterMailbox<std::uint64_t, RowTeam::kMaxCtas> by_cta[2];
  };

  __device__ __forceinline__ static SharedStorage& smem() {
    __shared__ SharedStorage storage;
    return storage;
  }

  unsigned cta_calls_ = 0;
  unsigned cluster_calls_ = 0;
};

}  // namespace spotweld::gpu
