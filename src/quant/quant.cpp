#include "spotweld/quant.hpp"

#include <algorithm>

#include "core/check.hpp"
#include "quant/max_rules.hpp"
#include "quant/quant_params.hpp"
#include "quant/rewrite.hpp"

namespace spotweld {
namespace {

void quantize_grid(const QuantParams& p, Device device, Stream stream) {
  if (device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { quantize_cpu<kIsa>(p); });
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) quantize_cuda(p, queue);
}

void raise_scales(const QuantParams& p, Device device, Stream stream) {
  if (device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { raise_scales_cpu<kIsa>(p); });
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) raise_scales_cuda(p, queue);
}

bool quantize_tiles(const QuantParams& p, const TensorView& x, Stream stream) {
  if (x.device.is_cpu() || p.grid.rows * p.grid.width != x.numel()) return false;
  const gpu::Queue queue(x.device, stream);
  if constexpr (gpu::kBuilt) return quantize_tiles_cuda(p, queue);
  return false;
}

void quantize_with(bool rounds_maxima, const TensorView& x, const Output& out, Stream stream) {
  Check check("quantize");
  check.input("x", x).activation();
  check_quantizer_output(check, std::get<QuantizedOutput>(out), x);
  if (x.numel() == 0) return write_scales_of_nothing(out, x.shape, stream);

  QuantParams p;
  RowSpace space(x.shape);
  space.bind(p.plain, x);
  bind(space, p.encoded, out, x.shape);
  Fp8Blocks& fp8 = p.encoded.fp8;
  if (rounds_maxima) fp8.round_maxima();
  // A tensor of one row is like any other row, unless that is long enough to share out.
  constexpr std::int64_t kLongestLoneRow = 1 << 16;
  const bool in_parts =
      fp8.rows > 1 || (fp8.whole_tensor && x.numel() > std::min(x.shape[-1], kLongestLoneRow));
  if (in_parts && !p.encoded.static_scale) {
    bool done = false;
    space.for_each_grid(p.grid, [&] { done = quantize_tiles(p, x, stream); });
    if (done) return;
    // A scale grows with its block's maximum, so it is the largest of those of the block's parts.
    // Atomic maxima find that in the output itself, with no scratch and in any order.
    const QuantizedView& q = std::get<QuantizedOutput>(out).tensor;
    const TensorView scales = fp8_scale_rows(q.scale, q.scheme);
    rewrite_scales({}, 0, fp8.rule.type, scales, stream);
    space.for_each_grid(p.grid, [&] { raise_scales(p, x.device, stream); });
    return space.for_each_grid(p.grid, [&] {
      p.encoded.static_scale = p.encoded.scale;
      quantize_grid(p, x.device, stream);
    });
  }
  space.for_each_grid(p.grid, [&] { quantize_grid(p, x.device, stream); });
}

}  // namespace

void quantize(const TensorView& x, const QuantizedOutput& out, Stream stream) {
  quantize_with(false, x, out, stream);
}

void quantize_rounding_maxima(const TensorView& x, const QuantizedOutput& out, Stream stream) {
  quantize_with(true, x, out, stream);
}

void zero_scale(const TensorView& scale, Stream stream) {
  Check("zero_scale_global_kernel").output("scale", scale).scalar();
  rewrite_scales({}, 0, {}, fp8_scale_rows(scale, kFp8Tensor), stream);
}

void spread_scale(const TensorView& scale, const TensorView& scales, Stream stream) {
  Check check("quantize_tensor_dynamic_scaled_fp8");
  check.input("scale", scale).shape({1});
  check.output("scales", scales).dtype({scale.dtype});
  if (scales.rank() == 0) check.fail("scales rank", "at least 1", "0");
  // The compiler's E8M0 tensors come as bytes.
  const ScaleType type{scale.dtype == DType::kUInt8 ? DType::kFloat8E8M0 : scale.dtype};
  const TensorView repeated{scale.data, scale.dtype, scale.device, {scales.shape[-1]}, {0}};
  rewrite_scales(repeated, 1, type, scales, stream);
}

void raise_scale(const TensorView& x, const Scheme& scheme, const TensorView& scale,
                 Stream stream) {
  Check check("max_reduction_scale_kernel");
  check_fp8_scheme(check, scheme);
  check.input("input", x).activation();
  check.output("scale", scale).scalar();

  QuantParams p;
  p.encoded.fp8 = Fp8Blocks(scheme, x.shape);
  RowSpace space(x.shape);
  space.bind(p.plain, x);
  space.bind(p.encoded.scale, fp8_scale_rows(scale, scheme));
  space.for_each_grid(p.grid, [&] { raise_scales(p, x.device, stream); });
}

void dequantize(const QuantizedView& q, const TensorView& out, Stream stream) {
  // The logical shape comes from `out`, so it is looked at before the inputs too.
  Argument("dequantize", "out", &out).activation();
  Check check("dequantize");
  check_quantized_input(check, q, out.shape);
  check.output("out", out);

  QuantParams p;
  RowSpace space(out.shape);
  space.bind(p.plain, out);
  bind(space, p.encoded, q, out.shape);
  space.for_each_grid(p.grid, [&] {
    if (out.device.is_cpu()) {
      return simd::dispatch([&]<simd::Isa kIsa> { dequantize_cpu<kIsa>(p); });
    }
    const gpu::Queue queue(out.device, stream);
    if constexpr (gpu::kBuilt) dequantize_cuda(p, queue);
  });
}

}  // namespace spotweld
