#include "quant/global_scale.hpp"

#include "core/check.hpp"
#include "quant/quant_params.hpp"
#include "quant/rewrite.hpp"

namespace spotweld {
namespace {

/// Atomic minima find the scale in the output itself, with no scratch and in any order.
void derive(const TensorView& x, const TensorView& out, Stream stream) {
  const TensorView scale = fp8_scale_rows(out, kFp8Tensor);
  rewrite_scales({}, GlobalScale::kCeiling, {}, scale, stream);

  QuantParams p;
  RowSpace space(x.shape);
  space.bind(p.plain, x);
  space.bind(p.encoded.scale, scale);
  space.for_each_grid(p.grid, [&] {
    if (x.device.is_cpu()) {
      return simd::dispatch([&]<simd::Isa kIsa> { lower_global_scale_cpu<kIsa>(p); });
    }
    const gpu::Queue queue(x.device, stream);
    if constexpr (gpu::kBuilt) lower_global_scale_cuda(p, queue);
  });
}

}  // namespace

void derive_global_scale(const TensorView& x, const TensorView& out, Stream stream) {
  Check check("derive_global_scale");
  check.input("x", x).activation();
  check.output("out", out).scalar();
  derive(x, out, stream);
}

void quantize_deriving_global_scale(const TensorView& x, const QuantizedView& out, Stream stream) {
  const QuantizedOutput output{out};
  Check of_scale("quantize");
  of_scale.input("x", x).activation();
  of_scale.output("out.global_scale", out.global_scale).scalar();
  Check of_parts("quantize");  // A second one, as it names the global scale as an input.
  of_parts.input("x", x);
  check_quantizer_output(of_parts, output, x);
  derive(x, out.global_scale.value(), stream);
  quantize(x, output, stream);
}

}  // namespace spotweld
