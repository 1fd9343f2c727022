// An unquantized operand of the CPU matmuls, and the interface that they read any operand through.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "simd/convert.hpp"
#include "simd/parallel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Rows of T, which `Layout` addresses.
template <class T, class Layout = Matrix>
struct PlainOperand {
  /// The type of the elements that read() returns.
  using Type = T;
  using Element = typename T::Element;
  /// The most bytes that a column takes in `stored`.
  static constexpr int kStoredBytes = sizeof(Element);

  const Layout& stored;

  /// Where a column lies in a contiguous row of `stored`.
  SPOTWELD_INLINE static std::int64_t byte_of(std::int64_t column) { return column * kStoredBytes; }

  /// Returns a slice of a row, contiguous and padded with zeros to whole chunks. It copies the
  /// slice to `staging` only if it must. That needs room for one chunk more than the padded slice.
  SPOTWELD_INLINE const Element* read(std::int64_t index, Span slice, Element* staging) const {
    return read(stored[index], slice, staging);
  }

  /// The same, for a row that has already been located.
  SPOTWELD_INLINE static const Element* read(const Row& row, Span slice, Element* staging) {
    const Element* first = row.as<Element>() + slice.first * row.step;
    if (row.step != 1 || slice.count % kLanes != 0) return stage(first, row.step, slice, staging);
    return first;
  }

 private:
  __attribute__((noinline)) static const Element* stage(const Element* first, std::int64_t step,
                                                        Span slice, Element* staging) {
    if (step == 1) {
      __builtin_memcpy(staging, first, slice.count * sizeof(Element));
    } else {
      for (int i = 0; i < slice.count; ++i) staging[i] = first[i * step];
    }
    __builtin_memset(staging + slice.count, 0, kLanes * sizeof(Element));
    return staging;
  }
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
