// The entry point of `gated_scaled_mm`. Hopper's kernel applies the gate to its accumulators. Any
// other call runs `scaled_mm` into the scratch, and then the gated activation.
#include <optional>
#include <string>

#include "core/scratch.hpp"
#include "gemm/gate.hpp"
#include "gemm/gated_scaled_kernels.hpp"
#include "gemm/scaled_matmuls.hpp"

namespace spotweld {
namespace {

constexpr std::string_view kGatedScaledMm = "gated_scaled_mm";

/// Returns a view with the result's shape and no memory.
TensorView gated_result(const ScaledOperands& operands, DType dtype) {
  TensorView result = operands.product(dtype);
  result.shape[-1] /= 2;
  return result;
}

ScaledOperands validate(Check& check, const QuantizedView& a, const QuantizedView& b, DType dtype,
                        const Output& out) {
  const ScaledOperands operands = check_operands(check, a, b, OperandRanks::kRows);
  if (operands.b.shape[0] % 2 != 0) {
    check.fail("b shape", "[2N, " + std::to_string(operands.b.shape[1]) + "]",
               to_string(operands.b.shape));
  }
  const TensorView result = gated_result(operands, dtype);
  Argument(kGatedScaledMm, "product", &result).floating();
  check_output(check, out, result);
  return operands;
}

struct FusedScaledCall {
  ScaledParams matmul;
  gemm::Tiling tiling;
};

std::optional<FusedScaledCall> plan_fusion(const ScaledOperands& operands, DType dtype,
                                           const Output& out, Stream stream) {
  const TensorView result = gated_result(operands, dtype);
  const auto* quantized = std::get_if<QuantizedOutput>(&out);
  if (result.device.is_cpu() || dtype == DType::kFloat32) return std::nullopt;
  if (quantized != nullptr && !can_fuse(*quantized)) return std::nullopt;
  int matmuls = 0;
  ScaledParams matmul;
  for_each_matmul(operands, {}, result, out, [&](const ScaledParams& p) { matmul = p, ++matmuls; });
  if (matmuls != 1) return std::nullopt;
  matmul.shape.n *= 2;
  const gpu::Queue queue(result.device, stream);
  if constexpr (gpu::kBuilt) {
    if (const auto tiling = gemm::plan_gated_scaled(matmul, queue)) {
      return FusedScaledCall{matmul, *tiling};
    }
  }
  return std::nullopt;
}

}  // namespace

std::int64_t gated_scaled_mm_scratch_bytes(const QuantizedView& a, const QuantizedView& b,
                                           DType dtype, const Output& out, Stream stream) {
  Check check(kGatedScaledMm);
  const ScaledOperands operands = validate(check, a, b, dtype, out);
  Scratch scratch(a.data.device);
  if (!plan_fusion(operands, dtype, out, stream))
    scratch.take(dtype, operands.product(dtype).shape);
  return scratch.bytes();
}

void gated_scaled_mm(const QuantizedView& a, const QuantizedView& b, Activation activation,
                     DType dtype, const Output& out, const TensorView& scratch, Stream stream) {
  Check check(kGatedScaledMm);
  const ScaledOperands operands = validate(check, a, b, dtype, out);
  check_gate(check, activation);

  if (const std::optional<FusedScaledCall> fused = plan_fusion(operands, dtype, out, stream)) {
    const gpu::Queue queue(a.data.device, stream);
    if constexpr (gpu::kBuilt) {
      gemm::gated_scaled_sm90(fused->matmul, activation, dtype, fused->tiling, queue);
    }
    return;
  }
  Scratch memory(a.data.device, scratch.data);
  const TensorView product = memory.take(dtype, operands.product(dtype).shape);
  check_scratch(check, scratch, memory.bytes());
  scaled_mm(a, b, {}, product, stream);
  apply_gate(product, activation, out, stream);
}

}  // namespace spotweld
