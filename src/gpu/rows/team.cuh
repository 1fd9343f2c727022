// The device side of a RowTeam (gpu/rows/team.hpp): its launch shape, and reductions over it.
//   threadIdx.x  is the thread's index within its team's share of a CTA.
//   threadIdx.y  selects the team, when several small teams share a CTA.
//   blockIdx.x   selects the row, or the group of rows that share a CTA.
//   blockIdx.y   is the CTA's rank in the cluster, when a team spans several CTAs.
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
  return {.grid = dim3(ceil_div(rows, team.teams_per_cta()), team.ctas),
          .block = dim3(team.threads, team.teams_per_cta())};
}

/// The row of this thread's team under one_team_per_row(). It may be past the last row.
template <class Int>
__device__ __forceinline__ Int team_row() {
  return Int{blockIdx.x} * blockDim.y + threadIdx.y;
}

/// Takes the place of TeamReducer in a kernel that works on Segments and needs no reduction.
struct NoReducer {
  static constexpr int kMaxThreads = RowTeam::kSharedCtaThreads;

  __device__ static unsigned cta_rank() { return 0; }
};

/// An all-reduce over a RowTeam: by shuffles within a warp, through smem across warps, and through
/// a ClusterMailbox across CTAs. Every thread gets the same result, and the order of the operations
/// depends only on the team's shape.
///
/// Every thread of the team constructs one, and all then make the same reductions, at most three.
/// Each reduction has its own smem, which saves the barrier that reusing it would need. A team that
/// fits in a warp uses no smem, and may make any number.
class TeamReducer {
 public:
  static constexpr int kMaxThreads = RowTeam::kMaxThreads;

  __device__ __forceinline__ TeamReducer() {
    if (gridDim.y == 1) return;
    if (threadIdx.x == 0) {
      for (int call = 0; call < kMaxCalls; ++call) {
        scratch(call).by_cta.init();
        scratch(call).by_cta.expect(gridDim.y);
      }
    }
    cluster_arrive_after_init();
  }

  /// This CTA's rank within the team's cluster.
  __device__ static unsigned cta_rank() { return blockIdx.y; }

  template <class Value>
  __device__ __forceinline__ Value sum(Value value) {
    return reduce(value, Value{}, [](const Value& a, const Value& b) { return a + b; });
  }

  /// Returns the team's maximum, or NaN if any thread's value is NaN.
  __device__ __forceinline__ float largest(float value) {
    return reduce(value, -INFINITY, [](float a, float b) { return max_or_nan(a, b); });
  }

  /// Like largest(), for values that are not negative. It takes one redux.sync for a whole warp.
  __device__ __forceinline__ float amax(float value) {
    return reduce(value, 0.0F, LargerMagnitude{});
  }

  /// Returns whether any team in this warp or CTA `wants` another reduction. Teams that share
  /// shuffles or barriers must all make the same calls, so they have to agree first.
  __device__ __forceinline__ bool any_team(bool wants) const {
    if (blockDim.y == 1) return wants;
    return blockDim.x <= kWarpSize ? __any_sync(kFullMask, wants) : __syncthreads_or(wants);
  }

 private:
  static constexpr int kMaxCalls = 3;

  struct LargerMagnitude {
    __device__ float operator()(float a, float b) const { return max_or_nan(a, b); }
  };

  /// Reduces over a full warp whose values repeat every `lanes` lanes.
  template <class Value, class Combine>
  __device__ __forceinline__ static Value warp_reduce(Value value, unsigned lanes,
                                                      Combine combine) {
    if constexpr (std::is_same_v<Combine, LargerMagnitude>) {
      // Non-negative floats have the same order as their bits, so an integer maximum will do.
      return __uint_as_float(__reduce_max_sync(kFullMask, __float_as_uint(value)));
    } else {
      return lane_reduce(value, lanes, combine);
    }
  }

  struct Scratch {
    std::uint64_t by_warp[RowTeam::kMaxThreads / kWarpSize];
    ClusterMailbox<std::uint64_t, RowTeam::kMaxCtas> by_cta;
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

    Scratch& smem = scratch(call);
    const unsigned warps = blockDim.x / kWarpSize;
    std::uint64_t* by_warp = smem.by_warp + threadIdx.y * warps;
    value = warp_reduce(value, kWarpSize, combine);
    if (lane_id() == 0) by_warp[warp_id()] = AsWord<Value>::word(value);
    __syncthreads();
    value = reduce_slots(by_warp, warps);
    if (gridDim.y == 1) return value;

    if (call == 0) cluster_wait();
    if (threadIdx.x < gridDim.y)
      smem.by_cta.send(threadIdx.x, blockIdx.y, AsWord<Value>::word(value));
    return reduce_slots(smem.by_cta.receive(), gridDim.y);
  }

  int calls_ = 0;
};

}  // namespace spotweld::gpu
