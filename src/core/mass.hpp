#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

/// The fixed point for a row's exponentials: the finest at which their sum fits in 64 bits. Such a
/// sum does not depend on its order. Up to a length of 2^19, rounding the terms costs it less than
/// FP32's roundoff.
class MassScale {
 public:
  explicit MassScale(std::int64_t length = 1) {
    const int fraction_bits = std::min(std::countl_zero<std::uint64_t>(length), 50);
    units_in_one_ = static_cast<float>(std::uint64_t{1} << fraction_bits);
  }

  /// The mass of an exponential is this many times it, rounded to the nearest integer.
  SPOTWELD_INLINE float units_in_one() const { return units_in_one_; }

 private:
  float units_in_one_;
};

}  // namespace spotweld
