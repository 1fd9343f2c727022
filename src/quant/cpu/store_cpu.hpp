// The store with which CPU row kernels write a plain, MXFP8 or NVFP4 output. FP8 outputs go through
// fp8_cpu.hpp.
#pragma once

#include <cstdint>

#include "quant/encoded_rows.hpp"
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

/// Writes one row of `out`, or a segment of it that starts at `first_column`. Values are rounded to
/// T before they are quantized, so a fused quantization gives the same bytes as the plain operator
/// followed by quantize().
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
      const std::int64_t scale_offset =
          ScaleTiles::block_offset((columns.first + first) / Format::kBlock);
      const float amax = block_amax<Format>(block);
      const std::uint32_t scale =
          static_scales_ ? Format::static_scale_code(static_scales_[scale_offset], amax)
                         : Format::scale_code(amax, global_scale_);
      scales_[scale_offset] = scale;
      const float multiplier = Format::multiplier(scale, 1 / global_scale_);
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
  SPOTWELD_INLINE static float block_amax(const float* block) {
    // Magnitudes sort as their bit patterns do, and an integer maximum vectorizes.
    std::uint32_t amax = 0;
#pragma omp simd reduction(max : amax)
    for (int i = 0; i < Format::kBlock; ++i) {
      const std::uint32_t bits = bits_of(Format::update_amax(0, block[i]));
      amax = bits > amax ? bits : amax;
    }
    return from_bits(amax);
  }

  const EncodedRows& out_;
  Row data_;
  std::uint8_t* scales_ = nullptr;
  const std::uint8_t* static_scales_ = nullptr;
  float global_scale_ = 1;
};

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
