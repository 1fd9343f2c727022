#include "spotweld/quant.hpp"

#include "core/check.hpp"
#include "quant/quant_params.hpp"

namespace spotweld {

void quantize(const TensorView& x, const QuantizedOutput& out, Stream stream) {
  const Output output = out;
  Check check("quantize");
  check.input("x", x).activation();
  check_output(check, output, x, kOwnScaleNames);

  QuantParams p;
  RowSpace space(x.shape);
  space.bind(p.plain, x);
  bind(space, p.encoded, output, x.shape);
  space.for_each_grid(p.grid, [&] {
    if (x.device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { quantize_cpu<kIsa>(p); });
    const gpu::Queue queue(x.device, stream);
    if constexpr (gpu::kBuilt) quantize_cuda(p, queue);
  });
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
