#pragma once

#include <cstdint>

#include "core/mass.hpp"
#include "gpu/floats.cuh"

namespace spotweld::gpu {

/// `exponential` is from 0 to 1, or NaN, which gives an arbitrary mass.
__device__ __forceinline__ std::uint64_t mass_of(float exponential, const MassScale& scale) {
  return __float2ull_rn(exponential * scale.units_in_one());
}

template <int N>
__device__ __forceinline__ std::uint64_t mass_of(const Floats<N>& e, const MassScale& scale) {
  std::uint64_t mass = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) mass += mass_of(e[i], scale);
  return mass;
}

}  // namespace spotweld::gpu
