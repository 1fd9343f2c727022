// What the quantizers' front door hands to their back ends.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/queue.hpp"
#include "quant/encoded.hpp"
#include "simd/isa.hpp"

namespace spotweld {

/// The same values in two forms. quantize reads the first, and dequantize the second.
struct QuantParams {
  RowGrid grid = {};
  Rows plain;
  EncodedRows encoded;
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

template <simd::Isa>
void dequantize_cpu(const QuantParams& p);
void dequantize_cuda(const QuantParams& p, const gpu::Queue& queue);

}  // namespace spotweld
