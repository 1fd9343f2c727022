// Sums over a cluster of whole blocks that also tell who contributed what. That is enough to find
// whose share covers a point, or where a block's share starts.
#pragma once

#include <cstdint>

#include "gpu/sm90/cluster.cuh"

namespace spotweld::gpu {

/// The whole cluster makes one of these before cluster_arrive_after_init(), and then any number of
/// calls.
///
/// Each step has two buffers that it uses in turn. Nobody can get two calls ahead of a thread that
/// still reads one, as the call between them needs that thread.
class ClusterScan {
 public:
  __device__ __forceinline__ ClusterScan() {
    if (threadIdx.x != 0) return;
    for (auto& mailbox : shared().by_block) mailbox.init();
  }

  /// The whole block calls this with a value for each warp. Lane `i` gets warp i's, or else 0.
  __device__ __forceinline__ std::uint64_t by_warp(std::uint64_t value) {
    std::uint64_t* slots = shared().by_warp[block_calls_++ % 2];
    if (lane_id() == 0) slots[warp_id()] = value;
    __syncthreads();
    return lane_id() < warps_in_block() ? slots[lane_id()] : 0;
  }

  /// The whole cluster calls this with a value for each block. Lane `i` gets block i's, or else 0.
  /// There must be a __syncthreads() between two calls.
  __device__ __forceinline__ std::uint64_t by_block(std::uint64_t value) {
    if (gridDim.y == 1) return lane_id() == 0 ? value : 0;
    const unsigned call = cluster_calls_++;
    auto& mailbox = shared().by_block[call % 2];
    if (threadIdx.x < gridDim.y) mailbox.send(threadIdx.x, blockIdx.y, value);
    if (threadIdx.x == 0) mailbox.expect(gridDim.y);
    const std::uint64_t* slots = mailbox.receive(call / 2);
    return lane_id() < gridDim.y ? slots[lane_id()] : 0;
  }

 private:
  struct Shared {
    std::uint64_t by_warp[2][kWarpSize];
    Mailbox<std::uint64_t, RowTeam::kMaxBlocks> by_block[2];
  };

  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  unsigned block_calls_ = 0;
  unsigned cluster_calls_ = 0;
};

}  // namespace spotweld::gpu
