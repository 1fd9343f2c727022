// What code shared by the host and the device is written with.
#pragma once

// Inlining is forced for more than speed. The CPU kernels are built once per instruction set, and
// the linker would keep only one out-of-line copy of a function, perhaps the AVX-512 one.
#ifdef __CUDACC__
#define SPOTWELD_INLINE __host__ __device__ __forceinline__
#else
#define SPOTWELD_INLINE inline __attribute__((always_inline))
#endif

namespace spotweld {

inline constexpr float kLog2E = 1.44269504F;

template <class Int, class Divisor>
SPOTWELD_INLINE constexpr Int ceil_div(Int value, Divisor divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int, class Multiple>
SPOTWELD_INLINE constexpr Int round_up(Int value, Multiple multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace spotweld
