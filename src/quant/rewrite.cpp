#include "quant/rewrite.hpp"

#include "simd/threads.hpp"

namespace spotweld {
namespace {

template <class Rewrite>
void rewrite_cpu(const Rewrite& shared) {
  // An element takes about a quarter of the time that it does in other operators.
  const std::int64_t cost = shared.grid.rows * shared.grid.width / 4;
  simd::for_each_range(shared.grid.rows, cost, [&](std::int64_t begin, std::int64_t end) {
    const Rewrite rewrite = shared;  // The compiler knows that no store changes a local copy.
    for (std::int64_t row = begin; row < end; ++row) {
      const RowIndex index = rewrite.grid.locate(row);
      for (std::int64_t column = 0; column < rewrite.grid.width; ++column) rewrite(index, column);
    }
  });
}

/// `space` is bound to the rows of `rewrite`.
template <class Rewrite>
void run_over(RowSpace& space, Rewrite& rewrite, Device device, Stream stream) {
  space.for_each_grid(rewrite.grid, [&] {
    if (device.is_cpu()) return rewrite_cpu(rewrite);
    const gpu::Queue queue(device, stream);
    if constexpr (gpu::kBuilt) rewrite_cuda(rewrite, queue);
  });
}

template <class Rewrite>
void run(Rewrite rewrite, const std::optional<TensorView>& from, const TensorView& to,
         Stream stream) {
  RowSpace space(to.shape);
  space.bind(rewrite.from, from);
  space.bind(rewrite.to, to);
  run_over(space, rewrite, to.device, stream);
}

void double_codes(const TensorView& scales, const Scheme& scheme, const TensorView& codes,
                  Stream stream) {
  CodeDoubling rewrite;
  rewrite.fp8 = Fp8Blocks(scheme, codes.shape);
  rewrite.width = codes.shape[-1];
  Dims blocks = codes.shape;
  blocks[-1] = ceil_div(rewrite.width, rewrite.fp8.columns);
  RowSpace space(blocks);
  if (rewrite.fp8.rows > 1) space.keep_matrix_rows();
  space.bind(rewrite.scales, scales);
  space.bind(rewrite.codes, codes);
  run_over(space, rewrite, codes.device, stream);
}

}  // namespace

void rewrite_scales(const std::optional<TensorView>& from, float factor, ScaleType type,
                    const TensorView& to, Stream stream) {
  ScaleRewrite rewrite;
  rewrite.type = type;
  rewrite.factor = factor;
  run(rewrite, from, to, stream);
}

void rewrite_codes(const TensorView& from, const TensorView& to, Stream stream) {
  run(CodeRewrite{}, from, to, stream);
}

void double_values(const QuantizedView& q, const QuantizedView& out, Stream stream) {
  // The codes come first, as the new scales may replace the old ones.
  const TensorView scales = fp8_scale_rows(q.scale, q.scheme);
  double_codes(scales, q.scheme, out.data, stream);
  ScaleDoubling rewrite;
  rewrite.from_type = {q.scheme.scale_dtype};
  rewrite.to_type = {out.scheme.scale_dtype};
  run(rewrite, scales, fp8_scale_rows(out.scale, out.scheme), stream);
}

}  // namespace spotweld
