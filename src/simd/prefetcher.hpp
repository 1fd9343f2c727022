// Prefetching that is spread over a computation. A core has few misses in flight at once, so a long
// burst of prefetches stalls it as loads would, and then leaves memory idle.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "simd/access.hpp"
#include "simd/parallel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Prefetches kBytes of each of some rows, evenly over `steps` calls of step().
///
/// It asks for L1, although the lines wait in L2. With the hint for L2, AMD's CPUs lose many of
/// them before their use if the rows' stride is a power of two.
template <int kBytes>
class RowPrefetcher {
 public:
  /// This one prefetches nothing.
  RowPrefetcher() = default;

  RowPrefetcher(const Matrix& matrix, Span rows, std::int64_t first_byte, int steps)
      : base_(matrix.first.data),
        // A line that begins before `first_byte` came in with the bytes before it.
        offset_(rows.first * matrix.stride_bytes + first_byte + 63),
        stride_bytes_(matrix.stride_bytes),
        rows_(rows.count),
        steps_(steps) {}

  SPOTWELD_INLINE void step() {
    for (due_ += rows_; due_ > 0; due_ -= steps_, offset_ += stride_bytes_) {
      prefetch_lines<kBytes, /*kToL1=*/true>(base_, offset_);
    }
  }

 private:
  const void* base_ = nullptr;
  std::int64_t offset_ = 0, stride_bytes_ = 0;
  int rows_ = 0, steps_ = 1;
  int due_ = 0;  ///< The rows that are due, times `steps_`.
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
