// The entry points of quantize and dequantize, and of the MAX building blocks that share their
// code.
//
// Static scales, and dynamic scales that lie within a row, take one launch. Dynamic FP8 scales that
// span rows also take one if a block fits in registers (cuda/quantize_tiles.cu). Otherwise they
// take three, which read the input twice: zero the scales, reduce into them, and quantize. No path
// needs scratch memory or a host synchronization, so all of them can be captured in a CUDA graph.
#include "spotweld/quant.hpp"

#include <algorithm>

#include "core/check.hpp"
#include "quant/fp8_transforms.hpp"
#include "quant/max_compat.hpp"
#include "quant/quant_params.hpp"

namespace spotweld {
namespace {

void quantize_grid(const QuantParams& p, Device device, Stream stream) {
  if (device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { quantize_cpu<kIsa>(p); });
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) quantize_cuda(p, queue);
}

void reduce_fp8_scales(const QuantParams& p, Device device, Stream stream) {
  if (device.is_cpu()) {
    return simd::dispatch([&]<simd::Isa kIsa> { reduce_fp8_scales_cpu<kIsa>(p); });
  }
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) reduce_fp8_scales_cuda(p, queue);
}

/// Tries the single-launch kernel, which needs the whole tensor in one grid.
bool quantize_tiles(const QuantParams& p, const TensorView& x, Stream stream) {
  if (x.device.is_cpu() || p.grid.rows * p.grid.width != x.numel()) return false;
  const gpu::Queue queue(x.device, stream);
  if constexpr (gpu::kBuilt) return quantize_tiles_cuda(p, queue);
  return false;
}

void quantize_with(bool rounds_amax, const TensorView& x, const Output& out, Stream stream) {
  Check check("quantize");
  check.input("x", x).activation();
  check_quantizer_output(check, std::get<QuantizedOutput>(out), x);
  if (x.numel() == 0) return write_empty_tensor_scales(out, x.shape, stream);

  QuantParams p;
  RowSpace space(x.shape);
  space.bind(p.plain, x);
  bind(space, p.encoded, out, x.shape);
  Fp8Blocks& fp8 = p.encoded.fp8;
  if (rounds_amax) fp8.round_amax();
  // A per-tensor scale over a single row is just a per-row scale, unless the row is so long that a
  // grid-wide reduction is faster.
  constexpr std::int64_t kMaxSingleRowWidth = 1 << 16;
  const bool needs_reduction =
      fp8.rows > 1 || (fp8.per_tensor && x.numel() > std::min(x.shape[-1], kMaxSingleRowWidth));
  if (needs_reduction && !p.encoded.static_scale) {
    bool done = false;
    space.for_each_grid(p.grid, [&] { done = quantize_tiles(p, x, stream); });
    if (done) return;
    // A block's scale is the largest of the scales of its pieces, so atomic maxima on the output
    // find it in any order. The last pass then treats those scales as static.
    const QuantizedView& q = std::get<QuantizedOutput>(out).tensor;
    const TensorView scales = fp8_scale_rows(q.scale, q.scheme);
    set_scales({}, 0, fp8.rule.type, scales, stream);
    space.for_each_grid(p.grid, [&] { reduce_fp8_scales(p, x.device, stream); });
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

void quantize_rounding_amax(const TensorView& x, const QuantizedOutput& out, Stream stream) {
  quantize_with(true, x, out, stream);
}

void zero_scale(const TensorView& scale, Stream stream) {
  Check("zero_scale_global_kernel").output("scale", scale).scalar();
  set_scales({}, 0, {}, fp8_scale_rows(scale, kFp8Tensor), stream);
}

void spread_scale(const TensorView& scale, const TensorView& scales, Stream stream) {
  Check check("quantize_tensor_dynamic_scaled_fp8");
  check.input("scale", scale).shape({1});
  check.output("scales", scales).dtype({scale.dtype});
  if (scales.rank() == 0) check.fail("scales rank", "at least 1", "0");
  // Under torch.compile, E8M0 tensors arrive as uint8.
  const ScaleType type{scale.dtype == DType::kUInt8 ? DType::kFloat8E8M0 : scale.dtype};
  const TensorView repeated{scale.data, scale.dtype, scale.device, {scales.shape[-1]}, {0}};
  set_scales(repeated, 1, type, scales, stream);
}

void max_reduce_scale(const TensorView& x, const Scheme& scheme, const TensorView& scale,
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
  space.for_each_grid(p.grid, [&] { reduce_fp8_scales(p, x.device, stream); });
}

void dequantize(const QuantizedView& q, const TensorView& out, Stream stream) {
  // `out` supplies the logical shape, so it must be validated before the inputs.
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
