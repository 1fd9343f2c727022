#include "quant/cpu/fp8_cpu.hpp"

#include "quant/cpu/codes_cpu.hpp"
#include "simd/parallel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {
namespace {

/// Calls `run(part, begin, end)` for each part of some columns, cut at the multiples of `size`.
template <class Run>
SPOTWELD_INLINE void for_each_part(std::int64_t begin, std::int64_t end, std::int64_t size,
                                   Run run) {
  for (std::int64_t part = begin / size; begin < end; ++part) {
    const std::int64_t stop = (part + 1) * size < end ? (part + 1) * size : end;
    run(part, begin, stop);
    begin = stop;
  }
}

/// The most recent columns that a source gave.
class Window {
 public:
  Window(ValueSource source, std::int64_t end) : source_(source), row_end_(end) {}

  /// Calls `run(columns, values)` for each stretch of some columns. Lanes past them hold anything.
  template <class Run>
  SPOTWELD_INLINE void for_each(std::int64_t begin, std::int64_t end, Run run) {
    if (begin < begin_ || end > end_) move_to(begin);
    for (; begin < end; begin += kLanes) {
      if (begin >= end_) move_to(begin);
      run(stretch_at(begin, end), values_ + (begin - begin_));
    }
  }

  /// It skips NaN.
  SPOTWELD_INLINE float largest_magnitude(std::int64_t begin, std::int64_t end) {
    Floats largest = Floats::all(0);
    for_each(begin, end, [&](Columns columns, const float* values) {
      Floats x = Floats::from([&](int i) {
        FloatRegister part;
        __builtin_memcpy(&part, values + i * kRegisterLanes, sizeof part);
        return part;
      });
      if (columns.count != kLanes) x = x.first(columns.count);
      largest = Floats::from(
          [&](int i) { return greater(greater(x.part[i], -x.part[i]), largest.part[i]); });
    });
    // Magnitudes order as their bits do, and an integer maximum vectorizes.
    std::uint32_t lanes[kLanes];
    __builtin_memcpy(lanes, &largest, sizeof lanes);
    std::uint32_t bits = 0;
#pragma omp simd reduction(max : bits)
    for (const std::uint32_t lane : lanes) bits = lane > bits ? lane : bits;
    return from_bits(bits);
  }

 private:
  void move_to(std::int64_t begin) {
    begin_ = begin;
    end_ = row_end_ - begin < kSegmentColumns ? row_end_ : begin + kSegmentColumns;
    __builtin_memset(values_ + (end_ - begin_), 0, kLanes * sizeof(float));
    source_(begin_, end_, values_);
  }

  ValueSource source_;
  std::int64_t row_end_;
  std::int64_t begin_ = 0, end_ = 0;
  alignas(64) float values_[kSegmentColumns + kLanes];
};

}  // namespace

void write_fp8(const EncodedRows& out, const RowIndex& index, std::int64_t begin, std::int64_t end,
               ValueSource source) {
  const Fp8Blocks& fp8 = out.fp8;
  const ScaleType type = fp8.rule.type;
  const Row data = out.data[index];
  const Row scales = fp8.scales_of(out.scale, index);
  const Row given = fp8.scales_of(out.static_scale, index);
  const bool writes_scales = fp8.is_first(index) && given.data != scales.data;
  Window window(source, end);
  with_fp8_format(fp8.dtype, [&]<DType kDType> {
    for_each_part(begin, end, fp8.columns, [&](auto block, auto first, auto stop) {
      const std::uint32_t code = given ? type.load(given, block)
                                       : fp8.rule.code_for(window.largest_magnitude(first, stop));
      if (writes_scales && first == block * fp8.columns) type.store(scales, block, code);
      const Divisor divisor = Divisor::of(type.decode(code));
      window.for_each(first, stop, [&](Columns columns, const float* values) {
        store_codes<kDType>(values, divisor, fp8.reciprocal, data, columns);
      });
    });
  });
}

void raise_fp8_scales(const EncodedRows& out, const RowIndex& index, std::int64_t begin,
                      std::int64_t end, ValueSource source) {
  const ScaleRule& rule = out.fp8.rule;
  const Row scales = out.fp8.scales_of(out.scale, index);
  Window window(source, end);
  for_each_part(begin, end, out.fp8.columns, [&](auto block, auto first, auto stop) {
    const std::uint32_t code = rule.code_for(window.largest_magnitude(first, stop));
    rule.type.at(scales, block, [code](auto* scale) {
      auto seen = __atomic_load_n(scale, __ATOMIC_RELAXED);
      while (seen < code && !__atomic_compare_exchange_n(scale, &seen, code, true, __ATOMIC_RELAXED,
                                                         __ATOMIC_RELAXED)) {
      }
    });
  });
}

void read_fp8(const EncodedRows& in, const RowIndex& index, std::int64_t begin, std::int64_t end,
              float* buffer) {
  const ScaleType type = in.fp8.rule.type;
  const Row data = in.data[index];
  const Row scales = in.fp8.scales_of(in.scale, index);
  with_fp8_format(in.fp8.dtype, [&]<DType kDType> {
    for_each_part(begin, end, in.fp8.columns, [&](auto block, auto first, auto stop) {
      const float scale = type.decode(type.load(scales, block));
      for_each_stretch(first, stop, false, [&](Columns columns) {
        load_codes<kDType>(data, columns, scale, buffer + (columns.first - begin));
      });
    });
  });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
