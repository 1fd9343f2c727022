// The CPU back ends of quantize, dequantize and the scale reductions. Threads take whole rows of
// MXFP8 and NVFP4, and segments of rows in every other case.
#include "quant/cpu/fp8_cpu.hpp"
#include "quant/cpu/store_cpu.hpp"
#include "quant/global_scale.hpp"
#include "quant/quant_params.hpp"
#include "simd/parallel.hpp"

namespace spotweld {
namespace {

using namespace simd;

template <class T>
void quantize_row(const QuantParams& p, const RowIndex& index) {
  const Row x = p.plain[index];
  const RowStore<T> out(p.encoded, index);
  for_each_chunk(p.grid.width, [&](Columns columns) { out.put(columns, load_as<T>(x, columns)); });
}

/// Calls `run`, which is write_fp8 or atomic_max_fp8_scales, on every segment of `columns` columns.
template <class T>
void for_each_fp8_segment(const QuantParams& p, std::int64_t columns, decltype(write_fp8) run) {
  for_each_segment(p.grid, columns, [&](const RowIndex& index, auto begin, auto end) {
    const auto values = [x = p.plain[index]](Columns at) { return load_as<T>(x, at); };
    run(p.encoded, index, begin, end, ValueSource::of<T>(values));
  });
}

template <class T>
float finite_amax(const Row& x, std::int64_t begin, std::int64_t end) {
  // Magnitudes sort as their bit patterns do, and an integer maximum vectorizes.
  std::uint32_t amax = 0;
  for_each_chunk(begin, end, false, [&](Columns columns) {
    const Floats loaded = load_as<T>(x, columns);
    float values[kLanes];
    __builtin_memcpy(values, &loaded, sizeof values);
#pragma omp simd reduction(max : amax)
    for (const float value : values) {
      const std::uint32_t bits = bits_of(GlobalScale::finite_magnitude(value));
      amax = bits > amax ? bits : amax;
    }
  });
  return from_bits(amax);
}

/// Merges the global scale of each segment into the output with an atomic minimum.
template <class T>
void reduce_global_scale(const QuantParams& p) {
  for_each_segment(p.grid, kSegmentColumns, [&](const RowIndex& index, auto begin, auto end) {
    auto* scale = p.encoded.scale.first.as<std::uint32_t>();
    const std::uint32_t bits = bits_of(GlobalScale::of(finite_amax<T>(p.plain[index], begin, end)));
    std::uint32_t seen = __atomic_load_n(scale, __ATOMIC_RELAXED);
    while (seen > bits && !__atomic_compare_exchange_n(scale, &seen, bits, true, __ATOMIC_RELAXED,
                                                       __ATOMIC_RELAXED)) {
    }
  });
}

template <class T>
void dequantize_fp8(const QuantParams& p) {
  for_each_segment(p.grid, kSegmentColumns, [&](const RowIndex& index, auto begin, auto end) {
    Floats values[kSegmentColumns / kLanes + 1];
    read_fp8(p.encoded, index, begin, end, reinterpret_cast<float*>(values));
    const Row out = p.plain[index];
    for_each_chunk(begin, end, false,
                   [&](Columns at) { store<T>(out, at, values[(at.first - begin) / kLanes]); });
  });
}

template <class T, class Format, bool kSwizzled = true>
void dequantize_row(const QuantParams& p, const RowIndex& index) {
  const Row data = p.encoded.data[index];
  const Row out = p.plain[index];
  const BlockScales<kSwizzled> scales(p.encoded, index);
  const float global_scale = p.encoded.load_global_scale();

  for_each_chunk(p.grid.width, [&](Columns columns) {
    std::uint8_t codes[kLanes];
    gather(data, code_bytes<Format>(columns), codes);
    if constexpr (Format::kCodeBits == 4) {
      for (int i = kLanes - 1; i >= 0; --i) codes[i] = codes[i / 2] >> (i % 2 * 4) & 0xF;
    }
    float values[kLanes] = {};
    for (int first = 0; first < columns.count; first += Format::kBlock) {
      const std::int64_t block = (columns.first + first) / Format::kBlock;
      const typename Format::Decoder decode(scales[block], global_scale);
#pragma omp simd
      for (int i = 0; i < Format::kBlock; ++i) values[first + i] = decode(codes[first + i]);
    }
    store<T>(out, columns, __builtin_bit_cast(Floats, values));
  });
}

}  // namespace

template <>
void quantize_cpu<kThisIsa>(const QuantParams& p) {
  with_dtype(p.plain.first.dtype, [&]<class T> {
    if (p.encoded.encoding == Encoding::kFp8) {
      return for_each_fp8_segment<T>(p, p.encoded.segment_columns(kSegmentColumns), write_fp8);
    }
    for_each_row(p.grid, [&](const RowIndex& index) { quantize_row<T>(p, index); });
  });
}

template <>
void reduce_fp8_scales_cpu<kThisIsa>(const QuantParams& p) {
  with_dtype(p.plain.first.dtype,
             [&]<class T> { for_each_fp8_segment<T>(p, kSegmentColumns, atomic_max_fp8_scales); });
}

template <>
void reduce_global_scale_cpu<kThisIsa>(const QuantParams& p) {
  with_dtype(p.plain.first.dtype, [&]<class T> { reduce_global_scale<T>(p); });
}

template <>
void dequantize_cpu<kThisIsa>(const QuantParams& p) {
  with_dtype(p.plain.first.dtype, [&]<class T> {
    if (p.encoded.encoding == Encoding::kFp8) return dequantize_fp8<T>(p);
    for_each_row(p.grid, [&](const RowIndex& index) {
      switch (p.encoded.encoding) {
        case Encoding::kNvfp4: return dequantize_row<T, Nvfp4>(p, index);
        case Encoding::kUnswizzledNvfp4: return dequantize_row<T, Nvfp4, false>(p, index);
        default: return dequantize_row<T, Mxfp8>(p, index);
      }
    });
  });
}

}  // namespace spotweld
