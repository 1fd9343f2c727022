// The entry points of the quantized matmuls: they validate the arguments, and pick the back end.
#include "gemm/scaled_mm.hpp"

#include <string>

#include "core/check.hpp"
#include "gemm/entry_point.hpp"
#include "gemm/scaled_matmuls.hpp"
#include "quant/encoded_rows.hpp"

namespace spotweld {
namespace {

constexpr std::string_view kScaledMm = "scaled_mm";

enum class Kernel : std::uint8_t { kFast, kNaive };

/// Only a grouped call can fault on the device, so only such a call passes `check`.
void run(Kernel kernel, ScaledParams& p, Device device, Stream stream,
         [[maybe_unused]] const Check* check = nullptr) {
  const bool naive = kernel == Kernel::kNaive;
  if (device.is_cpu()) {
    return simd::dispatch(
        [&]<simd::Isa kIsa> { naive ? naive_scaled_mm_cpu<kIsa>(p) : scaled_mm_cpu<kIsa>(p); });
  }
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) {
    if (check) p.group_options.faults = {*check, queue.fault_record()};
    naive ? naive_scaled_mm_cuda(p, queue) : scaled_mm_cuda(p, queue);
  }
}

/// The bias and the residual may each have any float dtype, so only their shapes must match.
void check_epilogue(Check& check, const ScaledOperands& operands, const Epilogue& epilogue) {
  if (const auto& bias = epilogue.bias) {
    check.input("bias", bias).floating().vector_for(operands.product(bias->dtype));
  }
  if (const auto& residual = epilogue.residual) {
    check.input("residual", residual, Check::Access::kReadOrReplace)
        .floating()
        .rows_for(operands.product(residual->dtype));
  }
  check_activation(check, epilogue.activation);
}

void check_plain_output(Check& check, const ScaledOperands& operands, const TensorView& out) {
  check.output("out", out).floating().like(operands.product(out.dtype));
}

ScaledOperands check_plain_call(std::string_view op, OperandRanks ranks, const QuantizedView& a,
                                const QuantizedView& b, const Epilogue& epilogue,
                                const TensorView& out) {
  Check check(op);
  const ScaledOperands operands = check_operands(check, a, b, ranks);
  check_epilogue(check, operands, epilogue);
  check_plain_output(check, operands, out);
  return operands;
}

void multiply(Kernel kernel, const ScaledOperands& operands, const Epilogue& epilogue, DType dtype,
              const Output& out, Stream stream) {
  for_each_matmul(operands, epilogue, operands.product(dtype), out,
                  [&](ScaledParams& p) { run(kernel, p, operands.a.view.data.device, stream); });
}

void multiply_groups(std::string_view op, Kernel kernel, const QuantizedView& a,
                     const QuantizedView& b, const TensorView& offsets,
                     const TensorView& expert_ids, const TensorView& out, bool zeroes_ungrouped,
                     Stream stream) {
  Check check(op);
  const ScaledOperands operands = check_operands(check, a, b, OperandRanks::kExperts);
  const Argument bounds = check.input("offsets", offsets).dtype({DType::kInt32, DType::kInt64});
  if (offsets.rank() != 1 || offsets.shape[0] == 0) {
    bounds.fail("shape", "[G + 1]", to_string(offsets.shape));
  }
  const std::int64_t count = offsets.shape[0] - 1, experts = operands.b.shape[0];
  check_extent(check, "G", count);
  check.input("expert_ids", expert_ids).dtype({DType::kInt32, DType::kInt64}).shape({count});
  check_plain_output(check, operands, out);

  const Groups groups{first_row(offsets), first_row(expert_ids), static_cast<int>(count),
                      static_cast<int>(experts)};
  if (out.device.is_cpu()) {
    for (int index = 0; index <= count; ++index) {
      raise_fault(check, groups.fault_at(index, out.shape[0]));
    }
  }
  for_each_matmul(operands, {}, out, out, [&](ScaledParams& p) {
    p.groups = groups;
    p.group_options.zeroes_ungrouped = zeroes_ungrouped;
    // With no groups there are no tiles to lay out, but there may be rows to zero.
    run(count == 0 ? Kernel::kNaive : kernel, p, out.device, stream, &check);
  });
}

}  // namespace

std::optional<ScaledParams> describe_scaled_mm_with(const QuantizedView& a, const QuantizedView& b,
                                                    const Epilogue& epilogue,
                                                    const TensorView& out) {
  constexpr std::string_view kOp = "scaled_mm_with";
  const ScaledOperands operands =
      check_plain_call(kOp, OperandRanks::kMatrices, a, b, epilogue, out);
  if (out.device.is_cpu()) Check(kOp).fail("out device", "a GPU", to_string(out.device));
  std::optional<ScaledParams> params;
  for_each_matmul(operands, epilogue, out, out, [&](const ScaledParams& p) { params = p; });
  return params;
}

void scaled_mm(const QuantizedView& a, const QuantizedView& b, const Epilogue& epilogue,
               const TensorView& out, Stream stream) {
  const ScaledOperands operands =
      check_plain_call(kScaledMm, OperandRanks::kRows, a, b, epilogue, out);
  multiply(Kernel::kFast, operands, epilogue, out.dtype, out, stream);
}

void scaled_mm(const QuantizedView& a, const QuantizedView& b, const Epilogue& epilogue,
               DType dtype, const QuantizedOutput& out, Stream stream) {
  Check check(kScaledMm);
  const ScaledOperands operands = check_operands(check, a, b, OperandRanks::kRows);
  check_epilogue(check, operands, epilogue);
  const TensorView product = operands.product(dtype);
  Argument(kScaledMm, "product", &product).floating();
  const Output output = out;
  check_output(check, output, product);
  if (!out.scratch) {
    if (can_fuse(out)) return multiply(Kernel::kFast, operands, epilogue, dtype, output, stream);
    check.fail("out.scratch", "given for all but dynamic E4M3 or E5M2 blocks of 1 x 128", "none");
  }
  if (!derives_scales_across_rows(out)) check.output("out.scratch", out.scratch).like(product);
  const TensorView& plain = out.scratch.value();
  multiply(Kernel::kFast, operands, epilogue, dtype, plain, stream);
  quantize(plain, out, stream);
}

void grouped_scaled_mm(const QuantizedView& a, const QuantizedView& b, const TensorView& offsets,
                       const TensorView& expert_ids, const TensorView& out, Stream stream) {
  multiply_groups("grouped_scaled_mm", Kernel::kFast, a, b, offsets, expert_ids, out, false,
                  stream);
}

void grouped_scaled_mm_into_new(const QuantizedView& a, const QuantizedView& b,
                                const TensorView& offsets, const TensorView& expert_ids,
                                const TensorView& out, Stream stream) {
  multiply_groups("grouped_scaled_mm", Kernel::kFast, a, b, offsets, expert_ids, out, true, stream);
}

void naive_scaled_mm(const QuantizedView& a, const QuantizedView& b, const TensorView& out,
                     Stream stream) {
  const ScaledOperands operands =
      check_plain_call("naive_scaled_mm", OperandRanks::kRows, a, b, {}, out);
  multiply(Kernel::kNaive, operands, {}, out.dtype, out, stream);
}

void naive_grouped_scaled_mm(const QuantizedView& a, const QuantizedView& b,
                             const TensorView& offsets, const TensorView& expert_ids,
                             const TensorView& out, Stream stream) {
  multiply_groups("naive_grouped_scaled_mm", Kernel::kNaive, a, b, offsets, expert_ids, out, false,
                  stream);
}

}  // namespace spotweld
