#pragma once

#include <bit>
#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

/// Divides numbers below 2^31 by one that the host chose, with a multiplication and a shift. A GPU
/// has no instruction for it, and spends about twenty on an integer division.
class FastDivmod {
 public:
  struct Result {
    std::uint32_t quotient;
    std::uint32_t remainder;
  };

  FastDivmod() = default;
  /// `divisor` is from 1 to 2^31.
  explicit FastDivmod(std::int64_t divisor)
      : divisor_(static_cast<std::uint32_t>(divisor)),
        shift_(std::bit_width(divisor_ - 1)),
        multiplier_(ceil_div(std::uint64_t{1} << (31 + shift_), divisor_)) {}

  SPOTWELD_INLINE std::uint32_t divisor() const { return divisor_; }

  SPOTWELD_INLINE Result operator()(std::uint32_t value) const {
    const auto high = static_cast<std::uint32_t>(std::uint64_t{2 * value} * multiplier_ >> 32);
    return {high >> shift_, value - (high >> shift_) * divisor_};
  }

 private:
  std::uint32_t divisor_ = 1;
  std::uint32_t shift_ = 0;
  std::uint32_t multiplier_ = 1U << 31;
};

}  // namespace spotweld
