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

template <class Rewrite>
void run(Rewrite rewrite, const std::optional<TensorView>& from, const TensorView& to,
         Stream stream) {
  RowSpace space(to.shape);
  space.bind(rewrite.from, from);
  space.bind(rewrite.to, to);
  space.for_each_grid(rewrite.grid, [&] {
    if (to.device.is_cpu()) return rewrite_cpu(rewrite);
    const gpu::Queue queue(to.device, stream);
    if constexpr (gpu::kBuilt) rewrite_cuda(rewrite, queue);
  });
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

}  // namespace spotweld
