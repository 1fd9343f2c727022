// Integer division by a divisor that is fixed before a kernel is launched.
#pragma once

#include <bit>
#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

/// Divides numbers below 2^31 with one multiplication and a shift, using constants that the host
/// computes. A GPU has no integer divide, and otherwise spends about twenty instructions on one.
class FastDivmod {
 public:
  struct Result {
    std::uint32_t quotient;
    std::uint32_t remainder;
  };

  FastDivmod() = default;
  /// `divisor` must be from 1 to 2^31.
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
