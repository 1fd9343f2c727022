// Quantizes and dequantizes FP8 on the CPU, one quantization block of a row at a time.
#include "quant/cpu/fp8_cpu.hpp"

#include "quant/cpu/codes_cpu.hpp"
#include "simd/parallel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {
namespace {

/// Calls `run(block, first, stop)` for the intersection of columns [begin, end) with each block of
/// `size` columns.
template <class Run>
SPOTWELD_INLINE void for_each_block(std::int64_t begin, std::int64_t end, std::int64_t size,
                                    Run run) {
  for (std::int64_t block = begin / size; begin < end; ++block) {
    const std::int64_t stop = (block + 1) * size < end ? (block + 1) * size : end;
    run(block, begin, stop);
    begin = stop;
  }
}

/// Caches a sliding window of a ValueSource's columns. A block that fits in the window is computed
/// once, although it is read twice: for the amax and for the codes.
class Window {
 public:
  Window(ValueSource source, std::int64_t end) : source_(source), row_end_(end) {}

  /// Calls `run(columns, values)` for each chunk of columns [begin, end). Any values past
  /// `columns.count` are arbitrary.
  template <class Run>
  SPOTWELD_INLINE void for_each(std::int64_t begin, std::int64_t end, Run run) {
    if (begin < begin_ || end > end_) move_to(begin);
    for (; begin < end; begin += kLanes) {
      if (begin >= end_) move_to(begin);
      run(chunk_at(begin, end), values_ + (begin - begin_));
    }
  }

  /// The amax of columns [begin, end), ignoring NaN.
  SPOTWELD_INLINE float amax(std::int64_t begin, std::int64_t end) {
    Floats lane_amax = Floats::all(0);
    for_each(begin, end, [&](Columns columns, const float* values) {
      Floats x = Floats::from([&](int i) {
        FloatRegister loaded;
        __builtin_memcpy(&loaded, values + i * kRegisterLanes, sizeof loaded);
        return loaded;
      });
      if (columns.count != kLanes) x = x.first(columns.count);
      lane_amax = Floats::from(
          [&](int i) { return greater(greater(x.part[i], -x.part[i]), lane_amax.part[i]); });
    });
    // Magnitudes sort as their bit patterns do, and an integer maximum vectorizes.
    std::uint32_t lanes[kLanes];
    __builtin_memcpy(lanes, &lane_amax, sizeof lanes);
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
  const Row static_scales = fp8.scales_of(out.static_scale, index);
  const bool writes_scales = fp8.in_first_row_of_block(index) && static_scales.data != scales.data;
  Window window(source, end);
  with_fp8_format(fp8.dtype, [&]<DType kDType> {
    for_each_block(begin, end, fp8.columns, [&](auto block, auto first, auto stop) {
      const std::uint32_t code = static_scales ? type.load(static_scales, block)
                                               : fp8.rule.code_for(window.amax(first, stop));
      if (writes_scales && first == block * fp8.columns) type.store(scales, block, code);
      const Divisor divisor = Divisor::of(type.decode(code));
      window.for_each(first, stop, [&](Columns columns, const float* values) {
        store_codes<kDType>(values, divisor, fp8.reciprocal, data, columns);
      });
    });
  });
}

void atomic_max_fp8_scales(const EncodedRows& out, const RowIndex& index, std::int64_t begin,
                           std::int64_t end, ValueSource source) {
  const ScaleRule& rule = out.fp8.rule;
  const Row scales = out.fp8.scales_of(out.scale, index);
  Window window(source, end);
  for_each_block(begin, end, out.fp8.columns, [&](auto block, auto first, auto stop) {
    const std::uint32_t code = rule.code_for(window.amax(first, stop));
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
    for_each_block(begin, end, in.fp8.columns, [&](auto block, auto first, auto stop) {
      const float scale = type.decode(type.load(scales, block));
      for_each_chunk(first, stop, false, [&](Columns columns) {
        load_codes<kDType>(data, columns, scale, buffer + (columns.first - begin));
      });
    });
  });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
