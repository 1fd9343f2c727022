// The inlining macro and the small arithmetic helpers that host and device code share.
#pragma once

// SPOTWELD_INLINE marks a function that both the host and the device may call. Forced inlining is
// needed for correctness: the CPU kernels are compiled once for each instruction set, and the
// linker would keep a single out-of-line copy of a shared function, perhaps the AVX-512 one.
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
