// The GPU's fixed-point sums of exponentials. core/fixed_point.hpp explains the format.
#pragma once

#include <cstdint>

#include "core/fixed_point.hpp"
#include "gpu/floats.cuh"

namespace spotweld::gpu {

/// Converts an exponential in [0, 1] to fixed point. NaN is allowed, and gives an arbitrary result.
__device__ __forceinline__ std::uint64_t to_fixed_point(float exponential,
                                                        const FixedPointScale& scale) {
  return __float2ull_rn(exponential * scale.units_in_one());
}

/// Converts each exponential to fixed point, and returns their sum.
template <int N>
__device__ __forceinline__ std::uint64_t fixed_point_sum(const Floats<N>& e,
                                                         const FixedPointScale& scale) {
  std::uint64_t sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += to_fixed_point(e[i], scale);
  return sum;
}

}  // namespace spotweld::gpu
