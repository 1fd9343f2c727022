// The entry point of merge_attention.
#include <span>

#include "attention/merge/merge_params.hpp"
#include "core/check.hpp"
#include "core/views.hpp"
#include "spotweld/attention.hpp"

namespace spotweld {

void merge_attention(const PartialAttention& a, const PartialAttention& b,
                     const PartialAttention& merged, Stream stream) {
  constexpr Check::Access kInPlace = Check::Access::kReadOrReplace;
  Check check("merge_attention");
  const Dims& shape = a.out.shape;
  check.input("out_a", a.out, kInPlace).activation();
  if (shape[-1] == 0) check.fail("out_a head size", "at least 1", "0");
  const Dims heads(std::span(shape.begin(), shape.end() - 1));
  check.input("lse_a", a.lse, kInPlace).dtype({DType::kFloat32}).shape(heads);
  check.input("out_b", b.out, kInPlace).like(a.out);
  check.input("lse_b", b.lse, kInPlace).like(a.lse);
  check.output("out", merged.out).like(a.out);
  check.output("lse", merged.lse).like(a.lse);

  fmha::MergeParams p;
  RowSpace space(shape);
  space.bind(p.out_a, a.out);
  space.bind(p.lse_a, as_rows(a.lse));
  space.bind(p.out_b, b.out);
  space.bind(p.lse_b, as_rows(b.lse));
  space.bind(p.out, merged.out);
  space.bind(p.lse, as_rows(merged.lse));
  space.for_each_grid(p.grid, [&] {
    if (a.out.device.is_cpu()) {
      return simd::dispatch([&]<simd::Isa kIsa> { fmha::merge_attention_cpu<kIsa>(p); });
    }
    const gpu::Queue queue(a.out.device, stream);
    if constexpr (gpu::kBuilt) fmha::merge_attention_cuda(p, queue);
  });
}

}  // namespace spotweld
