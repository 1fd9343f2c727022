// The parameters and back ends of quantize and dequantize.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "quant/encoded_rows.hpp"
#include "simd/isa.hpp"

namespace spotweld {

/// One tensor in two forms. quantize reads `plain` and writes `encoded`, and dequantize does the
/// reverse.
struct QuantParams {
  RowGrid grid = {};
  Rows plain;
  EncodedRows encoded;
};

/// Reads the one-byte scales of an MXFP8 or NVFP4 row, indexed by block.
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

/// Quantizes with static scales, or with dynamic scales that each depend on a single row.
template <simd::Isa>
void quantize_cpu(const QuantParams& p);
void quantize_cuda(const QuantParams& p, const gpu::Queue& queue);

/// Quantizes FP8 blocks that span rows in one launch, if a block is aligned and fits in a team's
/// registers. Otherwise it launches nothing and returns false.
bool quantize_tiles_cuda(const QuantParams& p, const gpu::Queue& queue);

/// Sets each FP8 scale to the larger of itself and the scale of its block's values in this grid. No
/// codes are written.
template <simd::Isa>
void reduce_fp8_scales_cpu(const QuantParams& p);
void reduce_fp8_scales_cuda(const QuantParams& p, const gpu::Queue& queue);

/// Sets `encoded.scale`, a single float32, to the smaller of itself and the GlobalScale of the
/// values in this grid.
template <simd::Isa>
void reduce_global_scale_cpu(const QuantParams& p);
void reduce_global_scale_cuda(const QuantParams& p, const gpu::Queue& queue);

template <simd::Isa>
void dequantize_cpu(const QuantParams& p);
void dequantize_cuda(const QuantParams& p, const gpu::Queue& queue);

}  // namespace spotweld
