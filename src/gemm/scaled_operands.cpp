// The validation of a quantized matmul's operands, and their conversion to ScaledMatrix.
#include "gemm/scaled_operands.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>

namespace spotweld {
namespace {

FastDivmod block_size(std::int64_t size) {
  return FastDivmod(size == 0 ? kWholeAxis : std::min(size, kWholeAxis));
}

/// The operand's logical shape, assuming that the last byte of each row is full.
Dims widest_shape(const Check& check, std::string_view name, const QuantizedView& q) {
  if (q.data.rank() == 0) check.fail(std::string(name) + " rank", "at least 1", "0");
  Dims shape = q.data.shape;
  if (q.data.dtype == DType::kInt32) shape[-1] *= 4;
  if (q.scheme == kNvfp4) shape[-1] *= 2;
  return shape;
}

/// NVFP4 packs two values in a byte, so only the other operand's K can show that its K is odd.
void resolve_odd_width(ScaledOperand& operand, const ScaledOperand& other) {
  if (operand.view.scheme == kNvfp4 && operand.shape[-1] == other.shape[-1] + 1) {
    --operand.shape[-1];
  }
}

void check_shapes(const Check& check, const Dims& a, const Dims& b, OperandRanks ranks) {
  const bool experts = ranks == OperandRanks::kExperts;
  if (ranks != OperandRanks::kRows && a.rank() != 2) {
    check.fail("a shape", experts ? "[T, K]" : "[M, K]", to_string(a));
  }
  if (b.rank() != (experts ? 3 : 2) || b[-1] != a[-1]) {
    const std::string expected = (experts ? "[E, N, " : "[N, ") + std::to_string(a[-1]);
    check.fail("b shape", expected + "] for a of shape " + to_string(a), to_string(b));
  }
  check_extent(check, experts ? "T" : "M",
               std::accumulate(a.begin(), a.end() - 1, std::int64_t{1}, std::multiplies<>()));
  check_extent(check, "N", b[-2]);
  check_extent(check, "K", b[-1]);
  if (experts) check_extent(check, "E", b[0]);
}

void check_blocks(const Check& check, const Scheme& a, const Scheme& b) {
  if (a.block_columns == 0 || b.block_columns == 0 || a.block_columns == b.block_columns) return;
  check.fail("b.scheme.block",
             std::to_string(a.block_columns) + " or 0 columns wide for a.scheme.block " +
                 to_string(Dims{a.block_rows, a.block_columns}),
             to_string(Dims{b.block_rows, b.block_columns}));
}

}  // namespace

bool ScaledOperand::has_scales_per_matrix() const {
  return is_swizzled(view) || (view.scheme.block_rows != 1 && !has_one_scale(view.scheme));
}

ScaledMatrix ScaledOperand::matrix(const EncodedRows& rows, const Matrix& codes,
                                   const Matrix& scales) const {
  const Scheme& scheme = view.scheme;
  ScaledMatrix result{.codes = codes,
                      .scales = scales,
                      .block_rows = block_size(scheme.block_rows),
                      .block_columns = block_size(scheme.block_columns),
                      .tiled = is_swizzled(view),
                      .tiles = rows.tiles,
                      .global_scale = rows.global_scale};
  result.codes.first.dtype = scheme.dtype;
  result.scales.first.dtype = scheme.scale_dtype;
  if (has_one_scale(scheme)) result.scales.first.step = 0;
  return result;
}

ScaledMatrix ScaledOperand::weight() const {
  Dims leading = shape;
  leading[-1] = 1;  // A weight has rows even if K is 0.
  RowSpace space(leading);
  space.keep_matrix_rows();
  EncodedRows rows;
  bind(space, rows, view, shape);
  RowGrid grid = {};
  space.for_each_grid(grid, [] {});

  ScaledMatrix result = matrix(rows, {rows.data.first, rows.data.stride_bytes[0]},
                               {rows.scale.first, rows.scale.stride_bytes[0]});
  result.expert_code_bytes = rows.data.stride_bytes[1];
  result.expert_scale_bytes = rows.scale.stride_bytes[1];
  return result;
}

TensorView ScaledOperands::product(DType dtype) const {
  TensorView result{nullptr, dtype, a.view.data.device, a.shape, {}};
  result.shape[-1] = b.shape[-2];
  return result;
}

ScaledOperands check_operands(Check& check, const QuantizedView& a, const QuantizedView& b,
                              OperandRanks ranks) {
  ScaledOperands operands{{a, widest_shape(check, "a", a)}, {b, widest_shape(check, "b", b)}};
  resolve_odd_width(operands.a, operands.b);
  resolve_odd_width(operands.b, operands.a);
  check_shapes(check, operands.a.shape, operands.b.shape, ranks);
  check_operand(check, kNamesOfA, a, operands.a.shape);
  check_operand(check, kNamesOfB, b, operands.b.shape);
  check_blocks(check, a.scheme, b.scheme);
  return operands;
}

void check_extent(const Check& check, std::string_view name, std::int64_t extent) {
  constexpr std::int64_t kLimit = kWholeAxis - (1 << 16);
  if (extent >= kLimit) check.fail(name, "below " + std::to_string(kLimit), std::to_string(extent));
}

}  // namespace spotweld
