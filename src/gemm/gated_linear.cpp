// The entry point of `gated_linear`. Hopper's kernel applies the gate to its accumulators. Any
// other call runs `linear` into the scratch, and then the gated activation.
#include <optional>
#include <string>

#include "core/check.hpp"
#include "core/scratch.hpp"
#include "gemm/entry_point.hpp"
#include "gemm/gate.hpp"
#include "gemm/linear.hpp"
#include "gemm/linear_kernels.hpp"

namespace spotweld {
namespace {

constexpr std::string_view kOp = "gated_linear";

/// Returns the shape of the matmul's product.
Dims validate(Check& check, const TensorView& x, const TensorView& weight, const TensorView& out) {
  check.input("x", x).activation();
  const Argument weights = check.input("weight", weight).dtype({x.dtype});
  if (weight.rank() != 2 || weight.shape[0] % 2 != 0 || weight.shape[1] != x.shape[-1]) {
    weights.fail("shape",
                 "[2N, " + std::to_string(x.shape[-1]) + "] for x of shape " + to_string(x.shape),
                 to_string(weight.shape));
  }
  Dims shape = x.shape;
  shape[-1] = weight.shape[0] / 2;
  check.output("out", out).dtype({x.dtype}).shape(shape);
  shape[-1] = weight.shape[0];
  return shape;
}

/// Describes the call as one matmul, or returns nothing if its rows do not merge into a matrix.
std::optional<LinearParams> as_one_matmul(const TensorView& x, const TensorView& weight,
                                          const TensorView& out) {
  RowGrid grid = {};
  Rows x_rows, out_rows;
  RowSpace space(out.shape);
  space.bind(x_rows, x);
  space.bind(out_rows, out);
  std::optional<LinearParams> whole;
  space.for_each_grid(grid, [&] {
    const int axis = longest_axis(grid);
    if (grid.extent[axis] * grid.width != out.numel()) return;
    whole =
        LinearParams{{grid.rows, weight.shape[0], weight.shape[1]},
                     {x_rows.first, x_rows.stride_bytes[axis]},
                     matrix_of(weight),
                     {{}, Activation::kNone, {}, {out_rows.first, out_rows.stride_bytes[axis]}}};
  });
  return whole;
}

struct FusedCall {
  LinearParams matmul;
  gemm::Tiling tiling;
};

std::optional<FusedCall> plan_fusion(const TensorView& x, const TensorView& weight,
                                     const TensorView& out, Stream stream) {
  if (x.device.is_cpu() || x.dtype == DType::kFloat32) return std::nullopt;
  const std::optional<LinearParams> matmul = as_one_matmul(x, weight, out);
  if (!matmul) return std::nullopt;
  const gpu::Queue queue(x.device, stream);
  if constexpr (gpu::kBuilt) {
    if (!queue.has_wgmma() || !gemm::suits_sm90(*matmul)) return std::nullopt;
    const auto problem = gemm::Problem::of(matmul->shape, matmul->epilogue);
    const auto hardware = gemm::Hardware::of(queue);
    if (const auto tiling = gemm::plan_gated_tiles(/*scaled=*/false, problem, hardware)) {
      return FusedCall{*matmul, *tiling};
    }
  }
  return std::nullopt;
}

}  // namespace

std::int64_t gated_linear_scratch_bytes(const TensorView& x, const TensorView& weight,
                                        const TensorView& out, Stream stream) {
  Check check(kOp);
  const Dims shape = validate(check, x, weight, out);
  Scratch scratch(x.device);
  if (!plan_fusion(x, weight, out, stream)) scratch.take(x.dtype, shape);
  return scratch.bytes();
}

void gated_linear(const TensorView& x, const TensorView& weight, Activation activation,
                  const TensorView& out, const TensorView& scratch, Stream stream) {
  Check check(kOp);
  const Dims shape = validate(check, x, weight, out);
  check_gate(check, activation);

  if (const std::optional<FusedCall> fused = plan_fusion(x, weight, out, stream)) {
    const gpu::Queue queue(x.device, stream);
    if constexpr (gpu::kBuilt) {
      gemm::gated_linear_sm90(fused->matmul, activation, fused->tiling, queue);
    }
    return;
  }
  Scratch memory(x.device, scratch.data);
  const TensorView product = memory.take(x.dtype, shape);
  check_scratch(check, scratch, memory.bytes());
  linear_as(kOp, FewRows::kSkinny, x, weight, {}, product, stream);
  apply_gate(product, activation, out, stream);
}

}  // namespace spotweld
