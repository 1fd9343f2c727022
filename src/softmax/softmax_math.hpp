// The arithmetic of softmax, shared by every kernel. There are three passes over a row:
//
//   row_max = max(x)
//   row_sum = sum(exp(x - row_max))
//   out     = exp(x - row_max) * (1 / row_sum)
//
// The exponentials are FP32, and are summed in 64-bit fixed point, so neither reduction depends on
// its order. A kernel may therefore split a row in whatever way suits the batch size, the strides
// and the alignment, and every split gives the same bits.
#pragma once

#include <cstdint>

#include "core/common.hpp"
#include "core/fixed_point.hpp"
#include "core/formats.hpp"

namespace spotweld {

/// The value to subtract from a row. For a row of -inf it is 0, so that the exponentials are zeros
/// instead of NaN.
SPOTWELD_INLINE float safe_max(float row_max) { return row_max == -kInfinity ? 0 : row_max; }

/// exp(x - row_max). Subtracting before multiplying by log2(e) stays accurate for any row max.
template <class Values>
SPOTWELD_INLINE Values exponentials(const Values& x, const Values& row_max) {
  return exp2((x - row_max) * x.all(kLog2E));
}

/// 1 / row_sum, from the fixed-point sum. It is NaN for a row with NaN or +inf, and 0 for a row of
/// -inf.
SPOTWELD_INLINE float inverse_sum_of(std::uint64_t row_sum, float row_max,
                                     const FixedPointScale& scale) {
  if (!is_finite(row_max)) return from_bits(kNanBits);
  if (row_sum == 0) return 0;
#ifdef __CUDA_ARCH__
  return __fdividef(scale.units_in_one(), static_cast<float>(row_sum));
#else
  return scale.units_in_one() / static_cast<float>(row_sum);
#endif
}

}  // namespace spotweld
