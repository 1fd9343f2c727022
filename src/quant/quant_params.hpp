// What the quantizers' entry point hands to their back ends.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "quant/encoded.hpp"
#include "simd/isa.hpp"

namespace spotweld {

/// The same values in two forms. quantize reads the first, and dequantize the second.
struct QuantParams {
  RowGrid grid = {};
  Rows plain;
  EncodedRows encoded;
};

/// The one-byte scales of a row of MXFP8 or NVFP4, by block.
template <bool kSwizzled>
class BlockScales {
 public:
  template <class Index>
  SPOTWELD_INLINE BlockScales(const EncodedRows& in, const Index& index)
      : first_(kSwizzled ? in.scales_of(in.scale, index)
                         : in.scale[index].template as<std::uint8_t>()),
        step_(in.scale.first.step) {}

  template <class Int>
  SPOTWELD_INLINE std::uint32_t operator[](Int block) const {
    return kSwizzled ? first_[ScaleTiles::block_offset(block)] : first_[block * step_];
  }

 private:
  const std::uint8_t* first_;
  std::int64_t step_;
};

/// For scales that are static, or that each lie in one row.
template <simd::Isa>
void quantize_cpu(const QuantParams& p);
void quantize_cuda(const QuantParams& p, const gpu::Queue& queue);

/// Quantizes FP8 blocks of several rows if each fits in a team's registers. Otherwise it does
/// nothing, and returns false.
bool quantize_tiles_cuda(const QuantParams& p, const gpu::Queue& queue);

/// Raises each FP8 scale to that of its values in this grid, if that is larger. Writes no data.
template <simd::Isa>
void raise_scales_cpu(const QuantParams& p);
void raise_scales_cuda(const QuantParams& p, const gpu::Queue& queue);

/// Lowers the one float32 of `encoded.scale` to the GlobalScale of the values in this grid, if that
/// is smaller.
template <simd::Isa>
void lower_global_scale_cpu(const QuantParams& p);
void lower_global_scale_cuda(const QuantParams& p, const gpu::Queue& queue);

template <simd::Isa>
void dequantize_cpu(const QuantParams& p);
void dequantize_cuda(const QuantParams& p, const gpu::Queue& queue);

}  // namespace spotweld
