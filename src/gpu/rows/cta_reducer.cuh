// A faster TeamReducer for the most common shape of team.
#pragma once

#include "gpu/rows/team.cuh"

namespace spotweld::gpu {

/// An all-reduce over a team that has a CTA to itself and no cluster. It gives the bits of
/// TeamReducer sooner, because each thread combines the warps' results without shuffles.
///
/// Every thread constructs one, and may then call sum() once and amax() once. A barrier must come
/// before the next one is constructed.
class CtaReducer {
 public:
  static constexpr int kMaxWarps = 16;

  static bool takes(const RowTeam& team) {
    return team.ctas == 1 && team.teams_per_cta() == 1 && team.threads <= kMaxWarps * kWarpSize;
  }

  __device__ __forceinline__ CtaReducer() {
    if (threadIdx.x >= warps_in_cta() && threadIdx.x < kMaxWarps) {
      scratch().sums.data[threadIdx.x] = scratch().maxima[threadIdx.x] = 0;
    }
  }

  __device__ __forceinline__ float sum(float value) const {
    value = lane_sum(value, kWarpSize);
    if (lane_id() == 0) scratch().sums.data[warp_id()] = value;
    __syncthreads();
    return pairwise_sum(Floats<kMaxWarps>(scratch().sums));
  }

  /// Returns the maximum of values that are not negative, which have the order of their bits.
  __device__ __forceinline__ float amax(float value) const {
    const auto warp_max = [](float own) {
      return __uint_as_float(__reduce_max_sync(kFullMask, __float_as_uint(own)));
    };
    value = warp_max(value);
    if (lane_id() == 0) scratch().maxima[warp_id()] = value;
    __syncthreads();
    return warp_max(scratch().maxima[threadIdx.x % kMaxWarps]);
  }

 private:
  struct alignas(16) Scratch {
    Floats<kMaxWarps> sums;
    float maxima[kMaxWarps];
  };

  __device__ __forceinline__ static Scratch& scratch() {
    __shared__ Scratch by_warp;
    return by_warp;
  }

  /// Adds in the order of a butterfly over N lanes.
  template <int N>
  __device__ __forceinline__ static float pairwise_sum(const Floats<N>& values) {
    if constexpr (N == 1) {
      return values[0];
    } else {
      return pairwise_sum(values.template part<N / 2>(0)) +
             pairwise_sum(values.template part<N / 2>(1));
    }
  }
};

}  // namespace spotweld::gpu
