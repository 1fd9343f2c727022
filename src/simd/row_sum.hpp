#pragma once

#include "simd/access.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Sums a row in FP32 lanes, and empties them into a double often enough to bound the error.
class RowSum {
 public:
  SPOTWELD_INLINE void add(Columns columns, const Floats& values) {
    lanes_ = lanes_ + values;
    if ((columns.first + kLanes) % kFlushColumns != 0) return;
    flushed_ += lanes_.sum();
    lanes_ = Floats::all(0);
  }

  SPOTWELD_INLINE float total() const { return static_cast<float>(flushed_ + lanes_.sum()); }

 private:
  static constexpr int kFlushColumns = 1024;
  Floats lanes_ = Floats::all(0);
  double flushed_ = 0;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
