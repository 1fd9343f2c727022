// How CPU row kernels quantize to FP8. A scale needs its whole block before the first code, so this
// asks the kernel for values, a buffer at a time.
#pragma once

#include <cstdint>

#include "quant/encoded.hpp"
#include "simd/access.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Fills a buffer with some columns of a row, rounded to the activations' dtype.
class ValueSource {
 public:
  /// `values_at(columns)` gives a stretch. It must outlive the result.
  template <class T, class Values>
  SPOTWELD_INLINE static ValueSource of(const Values& values_at) {
    return {&values_at, fill<T, Values>};
  }

  /// May write up to a stretch past the columns.
  SPOTWELD_INLINE void operator()(std::int64_t begin, std::int64_t end, float* buffer) const {
    fill_(values_at_, begin, end, buffer);
  }

 private:
  using Fill = void (*)(const void*, std::int64_t, std::int64_t, float*);

  ValueSource(const void* values_at, Fill fill) : values_at_(values_at), fill_(fill) {}

  template <class T, class Values>
  __attribute__((flatten)) static void fill(const void* values_at, std::int64_t begin,
                                            std::int64_t end, float* buffer) {
    for_each_stretch(begin, end, false, [&](Columns columns) {
      const Floats values = round_to<T>((*static_cast<const Values*>(values_at))(columns));
      __builtin_memcpy(buffer + (columns.first - begin), &values, sizeof values);
    });
  }

  const void* values_at_;
  Fill fill_;
};

/// Quantizes the columns of a row from `begin` to `end`, which are multiples of
/// EncodedRows::segment_columns() or the row's end. It may ask for a column twice.
void write_fp8(const EncodedRows& out, const RowIndex& index, std::int64_t begin, std::int64_t end,
               ValueSource source);

/// Raises the scales of the blocks that any columns lie in, as other threads may at the same time.
void raise_fp8_scales(const EncodedRows& out, const RowIndex& index, std::int64_t begin,
                      std::int64_t end, ValueSource source);

/// Decodes any columns into a buffer, which has room for a stretch more.
void read_fp8(const EncodedRows& in, const RowIndex& index, std::int64_t begin, std::int64_t end,
              float* buffer);

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
