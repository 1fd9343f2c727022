// The producer/consumer pipeline of a warp-specialized Hopper kernel: a ring of stages in smem,
// with two mbarriers for each stage.
//
// The full barrier completes a phase when the producers have filled the stage, and the empty
// barrier when the consumers have finished reading it. Every thread keeps its own PipelineState,
// and all of them visit the stages in the same order:
//
//   Producer warp                                    Consumer warp
//     pipeline.producer_acquire(state);                pipeline.consumer_wait(state);
//     if (elect_one()) {                               ...read the stage...
//       pipeline.producer_expect_tx(state, bytes);     pipeline.consumer_release(state.index());
//       ...TMA loads on full_barrier(state)...         state.next(stages);
//     }
//     state.next(stages);
//
// Producers and consumers both start from a new PipelineState. producer_acquire() waits for the
// opposite phase, which a new mbarrier reports as complete, so the first pass does not block.
#pragma once

#include <cstddef>

#include "gpu/sm90/barrier.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gpu {

/// A thread's position in a ring of stages. The phase flips each time the index wraps around.
///
/// The number of stages is an argument and not a member. It is a constant or a kernel parameter,
/// and a copy of a parameter would occupy a register throughout the mainloop.
class PipelineState {
 public:
  __device__ unsigned index() const { return index_; }
  __device__ unsigned phase() const { return phase_; }

  __device__ __forceinline__ void next(unsigned stages) {
    if (++index_ == stages) index_ = 0, phase_ ^= 1;
  }

  /// Moves on by `count`, which must not exceed `stages`.
  __device__ __forceinline__ void advance(unsigned count, unsigned stages) {
    index_ += count;
    if (index_ >= stages) index_ -= stages, phase_ ^= 1;
  }

  /// Moves on by any `count`, at the cost of a division.
  __device__ __forceinline__ void skip(unsigned count, unsigned stages) {
    const unsigned unwrapped = index_ + count;
    index_ = unwrapped % stages;
    phase_ ^= unwrapped / stages % 2;
  }

 private:
  unsigned index_ = 0;
  unsigned phase_ = 0;
};

/// The mbarriers of a ring of up to kMaxStages stages, which a kernel keeps in smem.
///
/// The kernel initializes each full barrier with the number of producer arrivals, and each empty
/// barrier with the number of consumer arrivals. It then calls fence_mbarrier_init(), and
/// synchronizes its CTA, or its cluster if other CTAs signal these barriers.
template <int kMaxStages>
struct PipelineBarriers {
  Mbarrier full[kMaxStages], empty[kMaxStages];
};

/// A thread's handle on a ring whose stages are kStageBytes apart.
template <int kMaxStages, int kStageBytes>
class Pipeline {
 public:
  /// Whole warps construct it. The stages start at `smem`, which the 128-byte swizzle needs to be
  /// aligned to 1024 bytes.
  __device__ __forceinline__ Pipeline(PipelineBarriers<kMaxStages>& barriers, std::byte* smem)
      : barriers_(warp_uniform_smem(barriers)), smem_(warp_uniform(smem_address(smem))) {}

  __device__ unsigned base_address() const { return smem_; }
  __device__ unsigned stage_address(unsigned index) const {
    static_assert(kStageBytes > 0, "the size of a stage is known only to the pipeline's user");
    return smem_ + index * kStageBytes;
  }

  /// Blocks until the consumers have released the stage.
  __device__ __forceinline__ void producer_acquire(const PipelineState& state) {
    barriers_.empty[state.index()].wait(state.phase() ^ 1);
  }

  /// Makes a TMA producer's one arrival. The stage is full once `bytes` have landed in it.
  __device__ __forceinline__ void producer_expect_tx(const PipelineState& state, unsigned bytes) {
    full_barrier(state).arrive_expect_tx(bytes);
  }

  /// Makes the arrival of a thread that wrote its share of the stage with ordinary stores.
  __device__ __forceinline__ void producer_commit(const PipelineState& state) {
    full_barrier(state).arrive();
  }

  /// The mbarrier on which the stage's TMA loads count their bytes.
  __device__ Mbarrier& full_barrier(const PipelineState& state) {
    return barriers_.full[state.index()];
  }

  /// Blocks until the stage is full.
  __device__ __forceinline__ void consumer_wait(const PipelineState& state) {
    full_barrier(state).wait(state.phase());
  }

  /// Tests whether the stage is full, without blocking. If it is, consumer_wait() is not needed.
  __device__ __forceinline__ bool consumer_test_wait(const PipelineState& state) {
    return full_barrier(state).test_wait(state.phase());
  }

  /// Makes one consumer arrival, usually from one lane of a warp. It takes an index because a
  /// consumer has often moved on by the time its WGMMAs have finished reading the stage.
  __device__ __forceinline__ void consumer_release(unsigned index) {
    barriers_.empty[index].arrive();
  }

  /// The form of consumer_release() that a whole warp calls.
  __device__ __forceinline__ void consumer_warp_release(unsigned index) {
    barriers_.empty[index].arrive_as_warp();
  }

 private:
  PipelineBarriers<kMaxStages>& barriers_;
  unsigned smem_;
};

/// A pipeline whose stages are filled by TMA multicast from several CTAs of a cluster. A producer
/// writes into its peers' stages, so its empty barriers count the consumer warps of every peer.
/// The size of a stage may vary, so its user finds the stages from base_address().
template <int kMaxStages>
class MulticastPipeline : public Pipeline<kMaxStages, 0> {
 public:
  /// The peers are the `ctas` CTAs from cluster rank `first_cta` on, this one among them.
  __device__ __forceinline__ MulticastPipeline(PipelineBarriers<kMaxStages>& barriers,
                                               std::byte* smem, unsigned first_cta, unsigned ctas)
      : Pipeline<kMaxStages, 0>(barriers, smem),
        has_peer_(lane_id() < ctas),
        peer_empty_(cluster_address(barriers.empty, first_cta + (has_peer_ ? lane_id() : 0))) {
    // The shuffle changes nothing, but ptxas would otherwise work the address out again in the
    // mainloop, between two WGMMAs.
    peer_empty_ = __shfl_sync(kFullMask, peer_empty_, lane_id());
  }

  /// Makes one arrival in every peer, unless `predicate` is false. The whole warp calls this, and
  /// lane i signals peer i.
  __device__ __forceinline__ void consumer_release_peers(unsigned index, bool predicate = true) {
    if (has_peer_ & predicate) Mbarrier::arrive_remote(peer_empty_ + index * sizeof(Mbarrier));
  }

 private:
  bool has_peer_;
  unsigned peer_empty_;  ///< The cluster address of the empty barriers in this lane's peer.
};

}  // namespace spotweld::gpu
