// A RowTeam on the device. threadIdx.x is the place in the team's block, threadIdx.y the team in a
// block that holds several, and blockIdx.y the block in a team that has several.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "gpu/floats.cuh"
#include "gpu/rows/team.hpp"
#include "gpu/runtime/launch.cuh"
#include "gpu/sm90/cluster.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gpu {

inline LaunchShape one_team_per_row(const RowTeam& team, std::int64_t rows) {
  return {.grid = dim3(ceil_div(rows, team.teams_per_block()), team.blocks),
          .block = dim3(team.threads, team.teams_per_block())};
}

template <class Int>
__device__ __forceinline__ Int team_row() {
  return Int{blockIdx.x} * blockDim.y + threadIdx.y;
}

/// Stands for a TeamReducer in a kernel whose teams each have a segment, and share nothing.
struct LoneSegment {
  static constexpr int kMaxThreads = RowTeam::kSharedBlockThreads;

  __device__ static unsigned block() { return 0; }
};

/// Reduces over a team: by lanes, by warps and then by blocks. Every thread gets the result.
///
/// The whole team makes one of these, and then makes up to three calls together. Each call has
/// shared memory of its own, which saves the barrier that would guard its reuse. A team within a
/// warp needs none, and may make any number.
class TeamReducer {
 public:
  static constexpr int kMaxThreads = RowTeam::kMaxThreads;

  __device__ __forceinline__ TeamReducer() {
    if (gridDim.y == 1) return;
    if (threadIdx.x == 0) {
      for (int call = 0; call < kMaxCalls; ++call) {
        scratch(call).by_block.init();
        scratch(call).by_block.expect(gridDim.y);
      }
    }
    cluster_arrive_after_init();
  }

  /// This one's number in the team.
  __device__ static unsigned block() { return blockIdx.y; }

  template <class Value>
  __device__ __forceinline__ Value sum(Value value) {
    return reduce(value, Value{}, [](const Value& a, const Value& b) { return a + b; });
  }

  /// NaN if any thread's value is.
  __device__ __forceinline__ float largest(float value) {
    return reduce(value, -INFINITY, [](float a, float b) { return max_or_nan(a, b); });
  }

  /// The same in fewer steps, for values that are not negative.
  __device__ __forceinline__ float largest_magnitude(float value) {
    return reduce(value, 0.0F, LargerMagnitude{});
  }

  /// Teams that share a warp or a block make their calls together. This tells whether any of them
  /// wants another, given whether this one does.
  __device__ __forceinline__ bool any_team(bool wants) const {
    if (blockDim.y == 1) return wants;
    return blockDim.x <= kWarpSize ? __any_sync(kFullMask, wants) : __syncthreads_or(wants);
  }

 private:
  static constexpr int kMaxCalls = 3;

  struct LargerMagnitude {
    __device__ float operator()(float a, float b) const { return max_or_nan(a, b); }
  };

  /// For a warp whose values repeat every `lanes`.
  template <class Value, class Combine>
  __device__ __forceinline__ static Value warp_reduce(Value value, unsigned lanes,
                                                      Combine combine) {
    if constexpr (std::is_same_v<Combine, LargerMagnitude>) {  // Magnitudes order as their bits do.
      return __uint_as_float(__reduce_max_sync(kFullMask, __float_as_uint(value)));
    } else {
      return lane_reduce(value, lanes, combine);
    }
  }

  struct Scratch {
    std::uint64_t by_warp[RowTeam::kMaxThreads / kWarpSize];
    Mailbox<std::uint64_t, RowTeam::kMaxBlocks> by_block;
  };

  __device__ __forceinline__ static Scratch& scratch(int call) {
    __shared__ Scratch by_call[kMaxCalls];
    return by_call[call];
  }

  template <class Value, class Combine>
  __device__ __forceinline__ Value reduce(Value value, Value identity, Combine combine) {
    const auto reduce_slots = [&](const std::uint64_t* slots, unsigned count) {
      const unsigned lanes = 1U << (32 - __clz(count - 1));
      const unsigned slot = threadIdx.x & (lanes - 1);
      return warp_reduce(slot < count ? AsWord<Value>::value(slots[slot]) : identity, lanes,
                         combine);
    };
    const int call = calls_++;
    if (blockDim.x <= kWarpSize) return lane_reduce(value, blockDim.x, combine);

    Scratch& shared = scratch(call);
    const unsigned warps = blockDim.x / kWarpSize;
    std::uint64_t* by_warp = shared.by_warp + threadIdx.y * warps;
    value = warp_reduce(value, kWarpSize, combine);
    if (lane_id() == 0) by_warp[warp_id()] = AsWord<Value>::word(value);
    __syncthreads();
    value = reduce_slots(by_warp, warps);
    if (gridDim.y == 1) return value;

    if (call == 0) cluster_wait();
    if (threadIdx.x < gridDim.y)
      shared.by_block.send(threadIdx.x, blockIdx.y, AsWord<Value>::word(value));
    return reduce_slots(shared.by_block.receive(), gridDim.y);
  }

  int calls_ = 0;
};

}  // namespace spotweld::gpu
