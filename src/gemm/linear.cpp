// The entry point of `linear`: it validates the arguments, and turns the leading dimensions into as
// few matmuls as it can.
#include "gemm/linear.hpp"

#include <string>

#include "core/check.hpp"
#include "gemm/entry_point.hpp"
#include "gemm/gemm_params.hpp"

namespace spotweld {
namespace {

void validate(std::string_view op, const TensorView& x, const TensorView& weight,
              const Epilogue& epilogue, const TensorView& out) {
  Check check(op);
  check.input("x", x).activation();
  const Argument weights = check.input("weight", weight).dtype({x.dtype});
  if (weight.rank() != 2 || weight.shape[1] != x.shape[-1]) {
    weights.fail("shape",
                 "[N, " + std::to_string(x.shape[-1]) + "] for x of shape " + to_string(x.shape),
                 to_string(weight.shape));
  }
  TensorView product = x;  // Only its shape and dtype are used.
  product.shape[-1] = weight.shape[0];
  check.input("bias", epilogue.bias).vector_for(product);
  check.input("residual", epilogue.residual, Check::Access::kReadOrReplace).rows_for(product);
  check.output("out", out).dtype({x.dtype, DType::kFloat32}).shape(product.shape);
  check_activation(check, epilogue.activation);
}

template <class Params>
void run(const Params& p, Device device, Stream stream) {
  if (device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { linear_cpu<kIsa>(p); });
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) linear_cuda(p, queue);
}

}  // namespace

void linear_as(std::string_view op, FewRows few_rows, const TensorView& x, const TensorView& weight,
               const Epilogue& epilogue, const TensorView& out, Stream stream) {
  validate(op, x, weight, epilogue, out);
  const Matrix weights = matrix_of(weight);
  const Row bias = first_row(epilogue.bias);

  RowGrid grid = {};
  Rows x_rows, residual_rows, out_rows;
  RowSpace space(out.shape);
  space.bind(x_rows, x);
  space.bind(residual_rows, epilogue.residual);
  space.bind(out_rows, out);
  // `select` picks, from any operand, the m rows that this launch covers.
  const auto multiply = [&](std::int64_t m, auto select) {
    run(LinearParamsFor<decltype(select(x_rows))>{{m, grid.width, x.shape[-1]},
                                                  select(x_rows),
                                                  weights,
                                                  {bias, epilogue.activation, select(residual_rows),
                                                   select(out_rows)}},
        x.device, stream);
  };
  space.for_each_grid(grid, [&] {
    if (few_rows == FewRows::kSkinny && grid.rows <= kMaxSkinnyRows) {
      return multiply(grid.rows, [&](const Rows& rows) { return GridRows{grid, rows}; });
    }
    for_each_matrix(grid, longest_axis(grid), multiply);
  });
}

void linear(const LinearBatch& batch, Device device, Stream stream) {
  if (!device.is_cpu()) {
    const gpu::Queue queue(device, stream);
    if constexpr (gpu::kBuilt) linear_cuda(batch, queue);
    return;
  }
  const GemmShape shape = batch.first.shape;
  const auto in_grid = [&](const Matrix& rows) {
    return GridRows{{{shape.m, 1, 1}, shape.m, shape.n}, {rows.first, {rows.stride_bytes}}};
  };
  for (int i = 0; i < batch.count; ++i) {
    const LinearParams p = batch[i];
    if (shape.m > kMaxSkinnyRows) {
      run(p, device, stream);
    } else {
      run(
          SkinnyParams{
              shape, in_grid(p.x), p.weight, {{}, {}, in_grid({}), in_grid(p.epilogue.out)}},
          device, stream);
    }
  }
}

void linear(const TensorView& x, const TensorView& weight, const Epilogue& epilogue,
            const TensorView& out, Stream stream) {
  linear_as("linear", FewRows::kSkinny, x, weight, epilogue, out, stream);
}

}  // namespace spotweld
