// FP8 output and input for CPU row kernels. A dynamic scale depends on its whole block, so a kernel
// cannot push values as it does into a RowStore. Instead, write_fp8() pulls them from the kernel
// through a ValueSource, one buffer at a time.
#pragma once

#include <cstdint>

#include "quant/encoded_rows.hpp"
#include "simd/access.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// A type-erased callback that fills a buffer with a range of a row's values, rounded to the
/// activation dtype. With it, the FP8 code is compiled once and not once per kernel.
class ValueSource {
 public:
  /// `values_at(columns)` returns the Floats of those columns. It must outlive the ValueSource.
  template <class T, class Values>
  SPOTWELD_INLINE static ValueSource of(const Values& values_at) {
    return {&values_at, fill<T, Values>};
  }

  /// Fills `buffer` with columns [begin, end). It may write up to kLanes floats past them.
  SPOTWELD_INLINE void operator()(std::int64_t begin, std::int64_t end, float* buffer) const {
    fill_(values_at_, begin, end, buffer);
  }

 private:
  using Fill = void (*)(const void*, std::int64_t, std::int64_t, float*);

  ValueSource(const void* values_at, Fill fill) : values_at_(values_at), fill_(fill) {}

  template <class T, class Values>
  __attribute__((flatten)) static void fill(const void* values_at, std::int64_t begin,
                                            std::int64_t end, float* buffer) {
    for_each_chunk(begin, end, false, [&](Columns columns) {
      const Floats values = round_to<T>((*static_cast<const Values*>(values_at))(columns));
      __builtin_memcpy(buffer + (columns.first - begin), &values, sizeof values);
    });
  }

  const void* values_at_;
  Fill fill_;
};

/// Quantizes columns [begin, end) of a row. Each bound is a multiple of
/// EncodedRows::segment_columns(), or the end of the row. `source` may be asked for a column twice.
void write_fp8(const EncodedRows& out, const RowIndex& index, std::int64_t begin, std::int64_t end,
               ValueSource source);

/// Sets the scale of each block that overlaps columns [begin, end) to the larger of itself and the
/// scale of those values. Other threads may update the same scales concurrently.
void atomic_max_fp8_scales(const EncodedRows& out, const RowIndex& index, std::int64_t begin,
                           std::int64_t end, ValueSource source);

/// Dequantizes columns [begin, end) into `buffer`, which needs room for kLanes extra floats.
void read_fp8(const EncodedRows& in, const RowIndex& index, std::int64_t begin, std::int64_t end,
              float* buffer);

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
