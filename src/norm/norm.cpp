// The entry points of the norms. They validate their arguments, fill in NormParams and choose a
// kernel.
#include "norm/norm.hpp"

#include <algorithm>

#include "core/check.hpp"
#include "norm/norm_params.hpp"

namespace spotweld {
namespace {

using OptionalTensor = std::optional<TensorView>;

/// Rejects a modulation of shape [B, H] beside an x of [B, S, H] when B equals S. Broadcasting
/// would apply it per token, although the caller more likely means per batch item, and the shapes
/// would give no sign of the mistake.
void check_unambiguous(const Argument& argument, const Dims& rows, const Dims& x) {
  if (rows.rank() == 1 || rows.rank() == x.rank() || rows[0] == 1 || rows[0] != x[0]) return;
  const int missing = x.rank() - rows.rank();
  Dims by_batch{rows[0]};
  Dims by_token{1};
  for (int axis = 1; axis < x.rank(); ++axis) {
    by_batch.push_back(axis > missing ? rows[axis - missing] : 1);
    by_token.push_back(axis >= missing ? rows[axis - missing] : 1);
  }
  argument.fail("shape",
                to_string(by_batch) + " to follow the batch or " + to_string(by_token) + " not to",
                to_string(rows) + ", which is ambiguous beside " + to_string(x));
}

/// Validates a per-row operand and its optional bias vector, such as gate and gate_bias.
void check_biased_rows(Check& check, const TensorView& x, std::string_view name,
                       const OptionalTensor& rows, std::string_view bias_name,
                       const OptionalTensor& bias) {
  const Argument argument = check.input(name, rows).rows_for(x);
  if (rows) check_unambiguous(argument, rows->shape, x.shape);
  check.input(bias_name, bias).vector_for(x);
  if (bias && !rows) check.fail(name, "given along with " + std::string(bias_name), "none");
}

void check_sum(Check& check, const ResidualSum& sum) {
  check.input("x", sum.x, Check::Access::kReadOrReplace).activation();
  check.input("residual", sum.residual, Check::Access::kReadOrReplace).like(sum.x);
  check_biased_rows(check, sum.x, "gate", sum.gate, "gate_bias", sum.gate_bias);
  check.input("input_scale", sum.input_scale).scalar();
}

void check_modulation(Check& check, const Modulation& m, const TensorView& x) {
  check.input("weight", m.weight).vector_for(x);
  check.input("bias", m.bias).vector_for(x);
  check_biased_rows(check, x, "scale", m.scale, "scale_bias", m.scale_bias);
  check_biased_rows(check, x, "shift", m.shift, "shift_bias", m.shift_bias);
}

void bind(RowSpace& space, NormParams& p, const ResidualSum& sum) {
  space.bind(p.x, sum.x);
  space.bind(p.residual, sum.residual);
  space.bind(p.gate, sum.gate);
  p.gate_bias = first_row(sum.gate_bias);
  p.input_scale = scalar_address(sum.input_scale);
}

void bind(RowSpace& space, NormParams& p, const Modulation& m) {
  space.bind(p.scale, m.scale);
  space.bind(p.shift, m.shift);
  p.weight = first_row(m.weight);
  p.bias = first_row(m.bias);
  p.scale_bias = first_row(m.scale_bias);
  p.shift_bias = first_row(m.shift_bias);
}

void run(const NormParams& p, Device device, Stream stream) {
  if (device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { norm_cpu<kIsa>(p); });
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) {
    const gpu::RowTeam team = norm_team(p.grid.width, p.x.first.dtype, queue.max_cluster_size());
    if (try_matrix_rmsnorm(p, team, queue)) return;
    if (fits_register_norm(p, team)) return register_norm(p, team, queue);
    if (try_persistent_norm(p, team, queue) || try_staged_norm(p, team, queue)) return;
    looped_norm(p, team, queue);
  }
}

struct Normalization {
  Statistic statistic;
  float eps;
  float weight_offset = NormParams::kNoOffset;
};

/// The general norm, which every public norm calls with the operands that it has.
void norm(std::string_view op, const ResidualSum& sum, const Normalization& normalization,
          const Modulation& modulation, const OptionalTensor& residual_out, const Output& out,
          Stream stream) {
  Check check(op);
  check_sum(check, sum);
  check_modulation(check, modulation, sum.x);
  check.finite_and_not_negative("eps", normalization.eps);
  check.finite("weight_offset", normalization.weight_offset);
  check_output(check, out, sum.x);
  check.output("residual_out", residual_out).like(sum.x);

  write_output(out, sum.x, stream, [&](const Output& target) {
    NormParams p;
    p.width = static_cast<float>(sum.x.shape[-1]);
    p.inverse_width = 1 / std::max(p.width, 1.0F);
    p.eps = normalization.eps;
    p.weight_offset = normalization.weight_offset;
    p.statistic = normalization.statistic;
    RowSpace space(sum.x.shape);
    bind(space, p, sum);
    bind(space, p, modulation);
    space.bind(p.residual_out, residual_out);
    bind(space, p.out, target, sum.x.shape);
    space.for_each_grid(p.grid, [&] { run(p, sum.x.device, stream); });
  });
}

}  // namespace

gpu::RowTeam norm_team(std::int64_t width, DType dtype, int max_ctas) {
  using gpu::RowTeam;
  const std::int64_t packs = gpu::packs_in(width, dtype);
  // Two packs per thread are as fast as four on a large batch, and a fifth faster on a small one.
  // Needing a cluster costs more than that, so a row that outgrows one CTA gets four. A float32 row
  // that outgrows the largest cluster gets eight.
  constexpr int kCtaThreads = 512;
  int packs_per_thread = packs <= RowTeam::kMinThreads ? 1 : 2;
  if (packs > packs_per_thread * kCtaThreads) packs_per_thread = 4;
  if (packs > packs_per_thread * kCtaThreads * max_ctas && dtype == DType::kFloat32) {
    packs_per_thread = 8;
  }
  return RowTeam::covering(packs, packs_per_thread, kCtaThreads, max_ctas);
}

void rmsnorm(const TensorView& x, const TensorView& weight, float eps, float weight_offset,
             const Output& out, Stream stream) {
  norm("rmsnorm", {x}, {Statistic::kRootMeanSquare, eps, weight_offset}, {weight}, {}, out, stream);
}

void rmsnorm_as(std::string_view op, const TensorView& x, const TensorView& weight, float eps,
                const Output& out, Stream stream) {
  norm(op, {x}, {Statistic::kRootMeanSquare, eps}, {weight}, {}, out, stream);
}

void layernorm(const TensorView& x, const TensorView& weight, const OptionalTensor& bias, float eps,
               const Output& out, Stream stream) {
  norm("layernorm", {x}, {Statistic::kMeanAndVariance, eps}, {weight, bias}, {}, out, stream);
}

void add_rmsnorm(const TensorView& x, const TensorView& residual, const TensorView& weight,
                 float eps, float weight_offset, const TensorView& residual_out, const Output& out,
                 Stream stream) {
  norm("add_rmsnorm", {x, residual}, {Statistic::kRootMeanSquare, eps, weight_offset}, {weight},
       residual_out, out, stream);
}

void add_layernorm(const TensorView& x, const TensorView& residual, const TensorView& weight,
                   const OptionalTensor& bias, float eps, const TensorView& residual_out,
                   const Output& out, Stream stream) {
  norm("add_layernorm", {x, residual}, {Statistic::kMeanAndVariance, eps}, {weight, bias},
       residual_out, out, stream);
}

void modulated_layernorm(const ResidualSum& sum, const Modulation& modulation, float eps,
                         const OptionalTensor& residual_out, const Output& out, Stream stream) {
  norm("modulated_layernorm", sum, {Statistic::kMeanAndVariance, eps}, modulation, residual_out,
       out, stream);
}

void gated_residual(const ResidualSum& sum, const TensorView& out, Stream stream) {
  Check check("gated_residual");
  check_sum(check, sum);
  check.output("out", out).like(sum.x);

  NormParams p;
  RowSpace space(sum.x.shape);
  bind(space, p, sum);
  space.bind(p.residual_out, out);
  space.for_each_grid(p.grid, [&] { run(p, sum.x.device, stream); });
}

}  // namespace spotweld
