#pragma once

#include <cstdint>

#include "core/mass.hpp"
#include "simd/convert.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// For each lane, the sum of its exponentials in fixed point. A conversion to integers would not
/// vectorize, so this adds a double that leaves the same integer in the mantissa.
class LaneMasses {
 public:
  explicit LaneMasses(const MassScale& scale) : rounder_(0x1p52 / scale.units_in_one()) {}

  SPOTWELD_INLINE void add(const Floats& exponentials) {
#pragma GCC unroll 8
    for (int i = 0; i < kRegisters; ++i) {
      const auto [low, high] = to_doubles(exponentials.part[i]);
      sums_[2 * i] += reinterpret_cast<Sums>(low + rounder_);
      sums_[2 * i + 1] += reinterpret_cast<Sums>(high + rounder_);
    }
    ++count_;
  }

  SPOTWELD_INLINE std::uint64_t operator[](int lane) const {
    constexpr int kEach = kRegisterLanes / 2;
    return sums_[lane / kEach][lane % kEach] - count_ * __builtin_bit_cast(std::uint64_t, rounder_);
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
  double rounder_;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
