// The entry points that derive NVFP4's global scale.
#include "quant/global_scale.hpp"

#include "core/check.hpp"
#include "quant/fp8_transforms.hpp"
#include "quant/quant_params.hpp"

namespace spotweld {
namespace {

/// Sets `out` to the ceiling and then lowers it with atomic minima. That needs no scratch memory,
/// and the result does not depend on the order.
void derive(const TensorView& x, const TensorView& out, Stream stream) {
  const TensorView scale = fp8_scale_rows(out, kFp8Tensor);
  set_scales({}, GlobalScale::kCeiling, {}, scale, stream);

  QuantParams p;
  RowSpace space(x.shape);
  space.bind(p.plain, x);
  space.bind(p.encoded.scale, scale);
  space.for_each_grid(p.grid, [&] {
    if (x.device.is_cpu()) {
      return simd::dispatch([&]<simd::Isa kIsa> { reduce_global_scale_cpu<kIsa>(p); });
    }
    const gpu::Queue queue(x.device, stream);
    if constexpr (gpu::kBuilt) reduce_global_scale_cuda(p, queue);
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
  Check derive_check("quantize");
  derive_check.input("x", x).activation();
  derive_check.output("out.global_scale", out.global_scale).scalar();
  // The global scale is an output of the first step and an input of the second, so each step needs
  // its own Check.
  Check quantize_check("quantize");
  quantize_check.input("x", x);
  check_quantizer_output(quantize_check, output, x);
  derive(x, out.global_scale.value(), stream);
  quantize(x, output, stream);
}

}  // namespace spotweld
