// The store that a CPU row kernel ends with, unless it writes FP8 (fp8_cpu.hpp).
#pragma once

#include <cstdint>

#include "quant/encoded.hpp"
#include "quant/formats/microscaled.hpp"
#include "simd/access.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// The bytes that hold the codes of `columns`.
template <class Format>
SPOTWELD_INLINE Columns code_bytes(Columns columns) {
  constexpr int kCodesPerByte = 8 / Format::kCodeBits;
  return {columns.first / kCodesPerByte, ceil_div(columns.count, kCodesPerByte)};
}

/// Writes a row of `out`, or a segment of one: rounded to T, and then quantized if `out` is.
template <class T>
class RowStore {
 public:
  RowStore(const EncodedRows& out, const RowIndex& index, std::int64_t first_column = 0)
      : out_(out), data_(out.data[index]) {
    if (out.encoding == Encoding::kPlain) return;
    scales_ = out.scales_of(out.scale, index);
    if (out.static_scale) static_scales_ = out.scales_of(out.static_scale, index);
    global_scale_ = out.load_global_scale();
    if (first_column == 0) out.clear_padding(index, 0, 1);
  }

  SPOTWELD_INLINE void put(Columns columns, const Floats& values) const {
    if (columns.dense || scales_ == nullptr) return store<T>(data_, columns, values);
    const Floats rounded = round_to<T>(values.first(columns.count));
    if (out_.encoding == Encoding::kNvfp4) return quantize<Nvfp4>(columns, rounded);
    quantize<Mxfp8>(columns, rounded);
  }

 private:
  template <class Format>
  __attribute__((noinline)) void quantize(Columns columns, const Floats& rounded) const {
    float values[kLanes];
    __builtin_memcpy(values, &rounded, sizeof values);
    for (int first = 0; first < columns.count; first += Format::kBlock) {
      float* block = values + first;
      const std::int64_t at = ScaleTiles::block_offset((columns.first + first) / Format::kBlock);
      const float largest = amax<Format>(block);
      const std::uint32_t scale = static_scales_
                                      ? Format::static_scale_code(static_scales_[at], largest)
                                      : Format::scale_code(largest, global_scale_);
      scales_[at] = scale;
      const float multiplier = Format::multiplier(scale, global_scale_);
#pragma omp simd
      for (int i = 0; i < Format::kBlock; ++i) block[i] *= multiplier;
    }

    std::uint8_t codes[kLanes];
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) codes[i] = Format::encode(values[i]);
    if constexpr (Format::kCodeBits == 4) {
      for (int i = 0; i < kLanes / 2; ++i) codes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
    if (data_.step != 1 || columns.count != kLanes) {
      return scatter(data_, code_bytes<Format>(columns), codes);
    }
    __builtin_memcpy(data_.data + code_bytes<Format>(columns).first, codes,
                     kLanes * Format::kCodeBits / 8);
  }

  template <class Format>
  SPOTWELD_INLINE static float amax(const float* block) {
    // Magnitudes order as their bits do, and an integer maximum vectorizes.
    std::uint32_t largest = 0;
#pragma omp simd reduction(max : largest)
    for (int i = 0; i < Format::kBlock; ++i) {
      const std::uint32_t bits = bits_of(Format::grow(0, block[i]));
      largest = bits > largest ? bits : largest;
    }
    return from_bits(largest);
  }

  const EncodedRows& out_;
  Row data_;
  std::uint8_t* scales_ = nullptr;
  const std::uint8_t* static_scales_ = nullptr;
  float global_scale_ = 1;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
