// The entry point of softmax. It permutes the operands so that kernels can read contiguous vectors.
// The softmax axis becomes the last one, unless it is strided and another axis is contiguous. Then
// that axis becomes the last, and the softmax runs down the columns.
#include "spotweld/softmax.hpp"

#include "core/check.hpp"
#include "core/views.hpp"
#include "softmax/softmax_params.hpp"

namespace spotweld {
namespace {

/// The operands, expanded to one shape so that the same view can be applied to all of them.
struct Operands {
  TensorView x;
  std::optional<TensorView> mask;
  TensorView out;

  template <class Change>
  void rearrange(Change change) {
    x = change(x);
    if (mask) mask = change(*mask);
    out = change(out);
  }

  void move_last(int axis) {
    rearrange([&](const TensorView& tensor) { return moved_last(tensor, axis); });
  }

  /// Merges the dimensions after `axis`, starting from the last, as far as the strides allow.
  void merge_dims_after(int axis) {
    while (x.rank() > axis + 2 && rows_adjoin(x) && rows_adjoin(out) &&
           (!mask || rows_adjoin(*mask))) {
      rearrange(with_joined_rows);
    }
  }

  /// If `axis` is strided, returns another axis that is contiguous and long enough for vector
  /// loads.
  std::optional<int> other_contiguous_axis(int axis) const {
    constexpr std::int64_t kMinColumns = 8;
    if (x.strides[axis] == 1) return std::nullopt;
    for (int other = x.rank() - 1; other >= 0; --other) {
      if (x.strides[other] == 1 && x.shape[other] >= kMinColumns) return other;
    }
    return std::nullopt;
  }
};

void run(const SoftmaxParams& p, Device device, Stream stream) {
  if (device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { softmax_cpu<kIsa>(p); });
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) (p.down_columns ? softmax_down_columns : softmax_along_rows)(p, queue);
}

}  // namespace

void softmax(const TensorView& x, std::int64_t dim, const std::optional<TensorView>& mask,
             const TensorView& out, Stream stream) {
  Check check("softmax");
  check.input("x", x, Check::Access::kReadOrReplace).floating();
  const int axis = check.axis(dim, x);
  check.input("mask", mask).dtype({DType::kBool, x.dtype, DType::kFloat32}).broadcasts_to(x.shape);
  check.output("out", out).like(x);

  Operands operands{with_rank(x, 1), std::nullopt, with_rank(out, 1)};
  if (mask) operands.mask = expanded(*mask, operands.x.shape);
  SoftmaxParams p;
  p.scale = FixedPointScale(operands.x.shape[axis]);
  operands.merge_dims_after(axis);
  const std::optional<int> contiguous_axis = operands.other_contiguous_axis(axis);
  operands.move_last(axis);
  if (contiguous_axis) {
    operands.move_last(*contiguous_axis > axis ? *contiguous_axis - 1 : *contiguous_axis);
  }
  p.down_columns = contiguous_axis.has_value();

  RowSpace space(operands.x.shape);
  if (p.down_columns) space.keep_matrix_rows();
  space.bind(p.x, operands.x);
  space.bind(p.mask, operands.mask);
  space.bind(p.out, operands.out);
  space.for_each_grid(p.grid, [&] { run(p, x.device, stream); });
}

}  // namespace spotweld
