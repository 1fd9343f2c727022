// Turns the leading dimensions of a quantized matmul's call into as few matmuls as it can.
#pragma once

#include "gemm/entry_point.hpp"
#include "gemm/scaled_operands.hpp"

namespace spotweld {

/// True if the matmul's own epilogue can write this quantized output.
inline bool can_fuse(const QuantizedOutput& out) {
  const Scheme& scheme = out.tensor.scheme;
  return scheme.block_rows == 1 && scheme.block_columns == kGroupColumns &&
         scheme.dtype != DType::kFloat8E4M3Fnuz && !out.static_scale;
}

/// Calls `launch(params)` for each matmul that a validated call comes to. `out` is plain, or passes
/// can_fuse(). `result` has its logical shape, and the dtype that the values are rounded to.
template <class Launch>
void for_each_matmul(const ScaledOperands& operands, const Epilogue& epilogue,
                     const TensorView& result, const Output& out, Launch launch) {
  const ScaledOperand& a = operands.a;
  const Dims& shape = result.shape;
  EncodedRows a_rows, out_rows;
  Rows residual_rows;
  RowSpace space(shape);
  bind(space, a_rows, a.view, a.shape);
  space.bind(residual_rows, epilogue.residual);
  bind(space, out_rows, out, shape);
  if (a.has_scales_per_matrix()) space.keep_matrix_rows();

  ScaledParams p;
  p.b = operands.b.weight();
  RowGrid grid = {};
  space.for_each_grid(grid, [&] {
    const int axis = a.has_scales_per_matrix() ? 0 : longest_axis(grid);
    for_each_matrix(grid, axis, [&](std::int64_t m, auto as_matrix) {
      p.shape = {m, shape[-1], a.shape[-1]};
      p.a = a.matrix(a_rows, as_matrix(a_rows.data), as_matrix(a_rows.scale));
      p.epilogue = {first_row(epilogue.bias), epilogue.activation, as_matrix(residual_rows),
                    as_matrix(out_rows.data)};
      if (out_rows.encoding == Encoding::kFp8) {
        const Fp8Blocks& fp8 = out_rows.fp8;
        p.quantization = {as_matrix(out_rows.scale), fp8.rule, fp8.reciprocal, result.dtype};
        p.quantization.scales.first.dtype = fp8.rule.type.dtype;
        p.epilogue.out.first.dtype = fp8.dtype;
      }
      launch(p);
    });
  });
}

}  // namespace spotweld
