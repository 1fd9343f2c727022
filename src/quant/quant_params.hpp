// What the quantizers' front door hands to their back ends.
#pragma once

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

template <simd::Isa>
void quantize_cpu(const QuantParams& p);
template <simd::Isa>
void dequantize_cpu(const QuantParams& p);

void quantize_cuda(const QuantParams& p, const gpu::Queue& queue);
void dequantize_cuda(const QuantParams& p, const gpu::Queue& queue);

}  // namespace spotweld
