#include "quant/quant_params.hpp"
#include "quant/store_cpu.hpp"
#include "simd/parallel.hpp"

namespace spotweld {
namespace {

using namespace simd;

template <class T>
void quantize_row(const QuantParams& p, const RowIndex& index) {
  const Row x = p.plain[index];
  const RowStore<T> out(p.encoded, index);
  for_each_stretch(p.grid.width,
                   [&](Columns columns) { out.put(columns, load_as<T>(x, columns)); });
}

template <class T, class Format>
void dequantize_row(const QuantParams& p, const RowIndex& index) {
  const Row data = p.encoded.data[index];
  const Row out = p.plain[index];
  const std::uint8_t* scales = p.encoded.scales_of(p.encoded.scale, index);
  const float global_scale = p.encoded.load_global_scale();

  for_each_stretch(p.grid.width, [&](Columns columns) {
    std::uint8_t codes[kLanes];
    gather(data, code_bytes<Format>(columns), codes);
    if constexpr (Format::kCodeBits == 4) {
      for (int i = kLanes - 1; i >= 0; --i) codes[i] = codes[i / 2] >> (i % 2 * 4) & 0xF;
    }
    float values[kLanes] = {};
    for (int first = 0; first < columns.count; first += Format::kBlock) {
      const std::int64_t at = ScaleTiles::block_offset((columns.first + first) / Format::kBlock);
      const typename Format::Decoder decode(scales[at], global_scale);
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
    for_each_row(p.grid, [&](const RowIndex& index) { quantize_row<T>(p, index); });
  });
}

template <>
void dequantize_cpu<kThisIsa>(const QuantParams& p) {
  with_dtype(p.plain.first.dtype, [&]<class T> {
    for_each_row(p.grid, [&](const RowIndex& index) {
      if (p.encoded.encoding == Encoding::kNvfp4) return dequantize_row<T, Nvfp4>(p, index);
      dequantize_row<T, Mxfp8>(p, index);
    });
  });
}

}  // namespace spotweld
