// The microkernel of the CPU's products of many rows. One operand is a panel: kLanes vectors,
// transposed so that each lies in one SIMD lane. The other is read one element at a time, and so
// may have any strides.
#pragma once

#include <cstdint>

#include "simd/floats.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// The microkernel's rows: enough accumulators to hide the FMA latency, and few enough to leave
/// registers for the operands.
inline constexpr int kPanelMicroRows = kRegisterLanes == 16 ? 8 : kRegisterLanes == 8 ? 3 : 1;

/// Adds `x[i * row_step + k * depth_step] * panel[k]` to `acc[i]`, for each k below `depth` in
/// order.
template <int kRows>
SPOTWELD_INLINE void multiply_panel(const float* x, std::int64_t row_step, std::int64_t depth_step,
                                    const Floats* panel, int depth, Floats (&acc)[kRows]) {
  for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      acc[i] = fma(Floats::all(x[i * row_step + k * depth_step]), panel[k], acc[i]);
    }
  }
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
