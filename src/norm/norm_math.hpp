// The FP32 arithmetic of the norms, shared by the CPU kernel and the GPU kernels.
//
// The kernel moves the data and passes a `read` callback. `read(operand)` returns the operand's
// values at the current columns, as a vector type with +, -, *, fma and all(). Every branch on an
// operand is uniform across a launch.
#pragma once

#include "core/common.hpp"
#include "core/inverse_root.hpp"
#include "norm/norm_params.hpp"

namespace spotweld {

/// One row of each operand. A member is a Row in memory, or packs whose loads a kernel has already
/// issued.
template <class Source, class Weights = Row, class Modulation = Source>
struct NormOperands {
  Source x, residual;
  Modulation gate, scale, shift;
  Weights weight, bias;
};

template <class Index>
SPOTWELD_INLINE NormOperands<Row> operands_of(const NormParams& p, const Index& index) {
  return {p.x[index],     p.residual[index], p.gate[index], p.scale[index],
          p.shift[index], p.weight,          p.bias};
}

/// r = residual + x * (gate + gate_bias) * input_scale
template <class Operands, class Read>
SPOTWELD_INLINE auto residual_sum(const NormParams& p, const Operands& row, float input_scale,
                                  Read read) {
  const auto x = read(row.x);
  const auto add_residual = [&](const auto& multiplier) {
    return p.residual ? fma(x, multiplier, read(row.residual)) : x * multiplier;
  };
  if (!p.gate) return add_residual(x.all(input_scale));
  auto gate = read(row.gate);
  if (p.gate_bias) gate = gate + read(p.gate_bias);
  if (p.input_scale) gate = gate * x.all(input_scale);
  return add_residual(gate);
}

/// sum(d) and sum(d^2) over a row, where d = r - pivot.
struct Moments {
  float sum;
  float squares;

  SPOTWELD_INLINE friend Moments operator+(const Moments& a, const Moments& b) {
    return {a.sum + b.sum, a.squares + b.squares};
  }
};

/// Decides whether LayerNorm needs a second pass. The first pass uses a pivot of 0. If the mean is
/// as large as the standard deviation, E[d^2] - E[d]^2 loses accuracy to cancellation, and this
/// returns the approximate mean as the pivot of a second pass. Otherwise it returns 0.
SPOTWELD_INLINE float second_pass_pivot(const NormParams& p, const Moments& first) {
  if (p.statistic == Statistic::kRootMeanSquare) return 0;
  const float mean = first.sum * p.inverse_width;
  return is_finite(first.squares) && 2 * mean * first.sum < first.squares ? 0 : mean;
}

/// Maps d to (d - mean(d)) / sqrt(variance + eps). RMSNorm takes the mean as 0.
///
/// After a second pass, mean(d) is the rounding error of the pivot. Subtracting it makes a constant
/// row normalize to exactly zero, and keeps a row with a large mean accurate.
class Standardizer {
 public:
  SPOTWELD_INLINE Standardizer(const NormParams& p, const Moments& moments) {
    float variance = moments.squares * p.inverse_width;
    if (p.statistic == Statistic::kMeanAndVariance) {
      // One Newton step makes sum / width exact whenever the quotient is representable.
      const float estimate = moments.sum * p.inverse_width;
      const float remainder = __builtin_fmaf(-estimate, p.width, moments.sum);
      mean_d_ = __builtin_fmaf(remainder, p.inverse_width, estimate);
      variance -= mean_d_ * mean_d_;
    }
    inverse_std_ = inverse_root(variance < 0 ? 0 : variance, p.eps);
  }

  template <class Values>
  SPOTWELD_INLINE Values operator()(const Values& d) const {
    return (d - d.all(mean_d_)) * d.all(inverse_std_);
  }

 private:
  float mean_d_ = 0;
  float inverse_std_;
};

/// y = (n * (weight + weight_offset) + bias) * (1 + scale + scale_bias) + shift + shift_bias
template <class Operands, class Values, class Read>
SPOTWELD_INLINE Values modulate(const NormParams& p, const Operands& row, Values y, Read read) {
  // The operands are applied one at a time, so that a GPU thread holds only one of them in FP32.
  if (p.weight) y = y * (read(row.weight) + y.all(p.weight_offset));
  if (p.bias) y = y + read(row.bias);
  if (p.scale) {
    Values scale = read(row.scale);
    if (p.scale_bias) scale = scale + read(p.scale_bias);
    y = fma(y, scale, y);
  }
  if (p.shift) y = y + read(row.shift);
  if (p.shift_bias) y = y + read(p.shift_bias);
  return y;
}

}  // namespace spotweld
