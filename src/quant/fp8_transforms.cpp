// Binds the transforms of fp8_transforms.hpp to tensors, and runs them on the CPU or the GPU.
#include "quant/fp8_transforms.hpp"

#include "simd/threads.hpp"

namespace spotweld {
namespace {

template <class Transform>
void transform_cpu(const Transform& shared) {
  // An element costs about a quarter of what it does in other operators.
  const std::int64_t cost = shared.grid.rows * shared.grid.width / 4;
  simd::for_each_range(shared.grid.rows, cost, [&](std::int64_t begin, std::int64_t end) {
    // The stores cannot alias a local copy, so the compiler may keep it in registers.
    const Transform transform = shared;
    for (std::int64_t row = begin; row < end; ++row) {
      const RowIndex index = transform.grid.locate(row);
      for (std::int64_t column = 0; column < transform.grid.width; ++column) {
        transform(index, column);
      }
    }
  });
}

/// Runs `transform`, whose operands are already bound to `space`.
template <class Transform>
void run_over(RowSpace& space, Transform& transform, Device device, Stream stream) {
  space.for_each_grid(transform.grid, [&] {
    if (device.is_cpu()) return transform_cpu(transform);
    const gpu::Queue queue(device, stream);
    if constexpr (gpu::kBuilt) transform_cuda(transform, queue);
  });
}

template <class Transform>
void run(Transform transform, const std::optional<TensorView>& from, const TensorView& to,
         Stream stream) {
  RowSpace space(to.shape);
  space.bind(transform.from, from);
  space.bind(transform.to, to);
  run_over(space, transform, to.device, stream);
}

void double_codes(const TensorView& scales, const Scheme& scheme, const TensorView& codes,
                  Stream stream) {
  DoubleCodes transform;
  transform.fp8 = Fp8Blocks(scheme, codes.shape);
  transform.width = codes.shape[-1];
  Dims blocks = codes.shape;
  blocks[-1] = ceil_div(transform.width, transform.fp8.columns);
  RowSpace space(blocks);
  if (transform.fp8.rows > 1) space.keep_matrix_rows();
  space.bind(transform.scales, scales);
  space.bind(transform.codes, codes);
  run_over(space, transform, codes.device, stream);
}

}  // namespace

void set_scales(const std::optional<TensorView>& from, float factor, ScaleType type,
                const TensorView& to, Stream stream) {
  SetScales transform;
  transform.type = type;
  transform.factor = factor;
  run(transform, from, to, stream);
}

void convert_codes_to_fnuz(const TensorView& from, const TensorView& to, Stream stream) {
  run(CodesToFnuz{}, from, to, stream);
}

void double_values(const QuantizedView& q, const QuantizedView& out, Stream stream) {
  // The codes go first, because they depend on the old scales, which may be overwritten in place.
  const TensorView scales = fp8_scale_rows(q.scale, q.scheme);
  double_codes(scales, q.scheme, out.data, stream);
  DoubleScales transform;
  transform.from_type = {q.scheme.scale_dtype};
  transform.to_type = {out.scheme.scale_dtype};
  run(transform, scales, fp8_scale_rows(out.scale, out.scheme), stream);
}

}  // namespace spotweld
