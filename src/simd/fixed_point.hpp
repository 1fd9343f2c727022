// The CPU's fixed-point sums of exponentials. core/fixed_point.hpp explains the format.
#pragma once

#include <cstdint>

#include "core/fixed_point.hpp"
#include "simd/convert.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Accumulates a fixed-point sum of exponentials in each lane.
///
/// A conversion from float to a 64-bit integer would not vectorize. Instead, each term is added to
/// a double whose ulp is one fixed-point unit, which rounds the term and leaves it in the low
/// mantissa bits. The doubles' bits are summed as integers, and the constant's share is subtracted
/// at the end.
class FixedPointSums {
 public:
  explicit FixedPointSums(const FixedPointScale& scale) : magic_(0x1p52 / scale.units_in_one()) {}

  SPOTWELD_INLINE void add(const Floats& exponentials) {
#pragma GCC unroll 8
    for (int i = 0; i < kRegisters; ++i) {
      const auto [low, high] = to_doubles(exponentials.part[i]);
      sums_[2 * i] += reinterpret_cast<Sums>(low + magic_);
      sums_[2 * i + 1] += reinterpret_cast<Sums>(high + magic_);
    }
    ++count_;
  }

  SPOTWELD_INLINE std::uint64_t operator[](int lane) const {
    constexpr int kSumsPerRegister = kRegisterLanes / 2;
    return sums_[lane / kSumsPerRegister][lane % kSumsPerRegister] -
           count_ * __builtin_bit_cast(std::uint64_t, magic_);
  }

  SPOTWELD_INLINE std::uint64_t total() const {
    std::uint64_t result = 0;
    for (int lane = 0; lane < kLanes; ++lane) result += (*this)[lane];
    return result;
  }

 private:
  using Sums = std::uint64_t __attribute__((vector_size(sizeof(FloatRegister))));

  Sums sums_[2 * kRegisters] = {};
  std::uint64_t count_ = 0;
  double magic_;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
