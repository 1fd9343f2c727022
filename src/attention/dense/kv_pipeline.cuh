// How tiles of one head of 128 tokens reach shared memory: a ring of slots that one warp has the
// copy engine fill, and that the consumers take in the same order.
#pragma once

#include <cstdint>

#include "attention/dense/dense_params.hpp"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/warp.cuh"

namespace spotweld::attention {

inline constexpr int kTileTokens = 128;
/// A tile is two boxes, each with half of every token's values in a line.
inline constexpr int kLineBytes = 128, kBoxColumns = kLineBytes / 2;
inline constexpr int kBoxes = kHeadDim / kBoxColumns;
inline constexpr int kBoxBytes = kTileTokens * kLineBytes;
inline constexpr int kConsumerWarps = 8;

/// One thread's view of the ring.
class TileRing {
 public:
  static constexpr int kSlots = 6, kSlotBytes = kBoxes * kBoxBytes;

  using Barriers = gpu::PipelineBarriers<kSlots>;

  /// Every thread of the block. `memory` starts on a multiple of 1024.
  __device__ __forceinline__ TileRing(Barriers& barriers, std::byte* memory)
      : pipeline_(barriers, memory) {
    if (threadIdx.x < kSlots) {
      barriers.full[threadIdx.x].init(1);
      barriers.empty[threadIdx.x].init(kConsumerWarps);
      gpu::fence_mbarrier_init();
    }
    __syncthreads();
  }

  /// The producer blocks until the next slot is empty, and starts a tile's copy to it.
  __device__ __forceinline__ void load(const gpu::TensorMap& map, int token, int head) {
    pipeline_.producer_acquire(state_);
    if (gpu::elect_one()) {
      pipeline_.producer_expect_tx(state_, kSlotBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        map.load(address_of(state_.index()) + box * kBoxBytes, token,
                 head * kHeadDim + box * kBoxColumns, pipeline_.full_barrier(state_));
      }
    }
    state_.next(kSlots);
  }

  /// A consumer blocks until the next slot is full, and moves on from it.
  __device__ __forceinline__ unsigned acquire() {
    pipeline_.consumer_wait(state_);
    const unsigned slot = state_.index();
    state_.next(kSlots);
    return slot;
  }

  __device__ unsigned address_of(unsigned slot) const { return pipeline_.stage_address(slot); }

  /// Each consumer warp, once it has read the slot.
  __device__ __forceinline__ void release(unsigned slot) {
    if (gpu::lane_id() == 0) pipeline_.consumer_release(slot);
  }

 private:
  gpu::Pipeline<kSlots, kSlotBytes> pipeline_;
  gpu::PipelineState state_;
};

}  // namespace spotweld::attention
