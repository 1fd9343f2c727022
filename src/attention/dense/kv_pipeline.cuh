// How tiles of one head of 128 tokens reach shared memory: a ring of slots that one warp has the
// copy engine fill, and that the consumers take in the same order.
#pragma once

#include <cstdint>

#include "attention/dense/dense_params.hpp"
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

  struct Barriers {
    gpu::Mbarrier full[kSlots], empty[kSlots];
  };

  /// Every thread of the block. `memory` starts on a multiple of 1024.
  __device__ __forceinline__ TileRing(Barriers& barriers, std::byte* memory)
      : barriers_(gpu::pinned_shared(barriers)), memory_(gpu::pinned(gpu::smem_address(memory))) {
    if (threadIdx.x < kSlots) {
      barriers.full[threadIdx.x].init(1);
      barriers.empty[threadIdx.x].init(kConsumerWarps);
      gpu::fence_mbarrier_init();
    }
    __syncthreads();
  }

  /// The producer blocks until the next slot is empty, and starts a tile's copy to it.
  __device__ __forceinline__ void load(const gpu::TensorMap& map, int token, int head) {
    barriers_.empty[slot_].wait(parity_ ^ 1);
    if (gpu::elect_one()) {
      barriers_.full[slot_].arrive_expect_tx(kSlotBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        map.load(address_of(slot_) + box * kBoxBytes, token, head * kHeadDim + box * kBoxColumns,
                 barriers_.full[slot_]);
      }
    }
    advance();
  }

  /// A consumer blocks until the next slot is full, and moves on from it.
  __device__ __forceinline__ unsigned acquire() {
    barriers_.full[slot_].wait(parity_);
    return advance();
  }

  __device__ unsigned address_of(unsigned slot) const { return memory_ + slot * kSlotBytes; }

  /// Each consumer warp, once it has read the slot.
  __device__ __forceinline__ void release(unsigned slot) {
    if (gpu::lane_id() == 0) barriers_.empty[slot].arrive();
  }

 private:
  __device__ __forceinline__ unsigned advance() {
    const unsigned left = slot_;
    if (++slot_ == kSlots) slot_ = 0, parity_ ^= 1;
    return left;
  }

  Barriers& barriers_;
  unsigned memory_;
  unsigned slot_ = 0;
  unsigned parity_ = 0;
};

}  // namespace spotweld::attention
