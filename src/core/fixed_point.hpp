// Fixed-point sums of exponentials, for softmax and the sampler.
//
// Each exponential, which lies in [0, 1], is rounded to an integer multiple of 2^-b, and the
// integers are added in 64 bits. Integer addition is associative, so a row's sum has the same bits
// however the row is divided among threads. Kernels are therefore free to choose that division to
// suit the batch size and the layout.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

/// Chooses b for rows of a given length: as many fraction bits as cannot overflow the sum, up to
/// 50. For lengths up to 2^19, rounding the terms adds less error to the sum than one FP32
/// rounding.
class FixedPointScale {
 public:
  explicit FixedPointScale(std::int64_t length = 1) {
    const int fraction_bits = std::min(std::countl_zero<std::uint64_t>(length), 50);
    units_in_one_ = static_cast<float>(std::uint64_t{1} << fraction_bits);
  }

  /// Returns 2^b. A value in fixed point is the value times this, rounded to the nearest integer.
  SPOTWELD_INLINE float units_in_one() const { return units_in_one_; }

 private:
  float units_in_one_;
};

}  // namespace spotweld
