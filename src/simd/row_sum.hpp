// The sum of a row on the CPU, with an error that does not grow with the row's width.
#pragma once

#include "simd/access.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Accumulates a row's chunks in FP32 lanes, and flushes the lanes into a double every
/// kFlushColumns columns. The chunks must be added in order.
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
