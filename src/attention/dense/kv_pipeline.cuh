// How the Hopper attention kernel's Q, K and V tiles reach smem.
//
// A tile is 128 tokens of one head, and fills one stage. All three tensors share one ring, in the
// order Q, K, V, K, V and so on. The producer warp loads them with TMA, and both consumer
// warpgroups read every stage.
#pragma once

#include <cstdint>

#include "attention/dense/dense_params.hpp"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/warp.cuh"

namespace spotweld::attention {

inline constexpr int kTileTokens = 128;
/// A swizzled TMA box is at most 128 bytes wide, so a tile is two boxes of half the head dim each.
inline constexpr int kBoxRowBytes = 128, kBoxColumns = kBoxRowBytes / 2;
inline constexpr int kBoxes = kHeadDim / kBoxColumns;
inline constexpr int kBoxBytes = kTileTokens * kBoxRowBytes;
inline constexpr int kConsumerWarps = 8;

/// One thread's view of the stages, with its position among them.
class KvPipeline {
 public:
  static constexpr int kStages = 6, kStageBytes = kBoxes * kBoxBytes;

  using Barriers = gpu::PipelineBarriers<kStages>;

  /// Every thread of the CTA must construct it. The stages start at `smem`.
  __device__ __forceinline__ KvPipeline(Barriers& barriers, std::byte* smem)
      : pipeline_(barriers, smem) {
    if (threadIdx.x < kStages) {
      barriers.full[threadIdx.x].init(1);
      barriers.empty[threadIdx.x].init(kConsumerWarps);
      gpu::fence_mbarrier_init();
    }
    __syncthreads();
  }

  /// The producer warp waits for the next stage to be empty, and issues a tile's TMA loads into it.
  __device__ __forceinline__ void load(const gpu::TensorMap& map, int token, int head) {
    pipeline_.producer_acquire(state_);
    if (gpu::elect_one()) {
      pipeline_.producer_expect_tx(state_, kStageBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        map.load(stage_address(state_.index()) + box * kBoxBytes, token,
                 head * kHeadDim + box * kBoxColumns, pipeline_.full_barrier(state_));
      }
    }
    state_.next(kStages);
  }

  /// A consumer waits until the current stage is full, moves past it, and returns its index.
  __device__ __forceinline__ unsigned next_full_stage() {
    pipeline_.consumer_wait(state_);
    const unsigned stage = state_.index();
    state_.next(kStages);
    return stage;
  }

  __device__ unsigned stage_address(unsigned stage) const { return pipeline_.stage_address(stage); }

  /// Each consumer warp calls this once it has finished reading the stage.
  __device__ __forceinline__ void consumer_release(unsigned stage) {
    if (gpu::lane_id() == 0) pipeline_.consumer_release(stage);
  }

 private:
  gpu::Pipeline<kStages, kStageBytes> pipeline_;
  gpu::PipelineState state_;
};

}  // namespace spotweld::attention
