#include "gemm/linear.hpp"

#include <algorithm>
#include <string>

#include "core/check.hpp"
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
  if (epilogue.activation > Activation::kSilu) {
    check.fail("activation", "kNone, kGelu, kTanhGelu or kSilu",
               std::to_string(static_cast<int>(epilogue.activation)));
  }
}

void run(const LinearParams& p, Device device, Stream stream) {
  if (device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { linear_cpu<kIsa>(p); });
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) linear_cuda(p, queue);
}

}  // namespace

void linear_as(std::string_view op, FewRows few_rows, const TensorView& x, const TensorView& weight,
               const Epilogue& epilogue, const TensorView& out, Stream stream) {
  validate(op, x, weight, epilogue, out);
  LinearParams p;
  const Rows weights = unmerged_rows(weight);
  p.weight = {weights.first, weights.stride_bytes[0]};
  p.epilogue.bias = first_row(epilogue.bias);
  p.epilogue.activation = epilogue.activation;

  RowGrid grid = {};
  Rows x_rows, residual_rows, out_rows;
  RowSpace space(out.shape);
  space.bind(x_rows, x);
  space.bind(residual_rows, epilogue.residual);
  space.bind(out_rows, out);
  space.for_each_grid(grid, [&] {
    // Leading dimensions that do not merge leave a stack of matrices, along the longest of them.
    const auto axis = std::ranges::max_element(grid.extent) - std::begin(grid.extent);
    p.shape = {grid.extent[axis], grid.width, x.shape[-1]};
    p.skinny = few_rows == FewRows::kSkinny && p.shape.m <= kMaxSkinnyRows;
    RowGrid stack = grid;
    stack.extent[axis] = 1;
    for (std::int64_t matrix = 0; matrix < grid.rows / p.shape.m; ++matrix) {
      const RowIndex first = stack.locate(matrix);
      p.x = {x_rows[first], x_rows.stride_bytes[axis]};
      p.epilogue.residual = {residual_rows[first], residual_rows.stride_bytes[axis]};
      p.epilogue.out = {out_rows[first], out_rows.stride_bytes[axis]};
      run(p, x.device, stream);
    }
  });
}

void linear(const TensorView& x, const TensorView& weight, const Epilogue& epilogue,
            const TensorView& out, Stream stream) {
  linear_as("linear", FewRows::kSkinny, x, weight, epilogue, out, stream);
}

}  // namespace spotweld
