// The arithmetic of a norm, written once for every kernel.
//
// A kernel brings the data: `read(operand)` gives the FP32 values of the columns at hand, as a
// vector type with +, -, *, fma and all(). The branches go the same way for a whole launch.
#pragma once

#include "core/common.hpp"
#include "core/inverse_root.hpp"
#include "norm/norm_params.hpp"

namespace spotweld {

/// The operands that a kernel may load early, as rows or as data that is already on its way.
template <class Source, class Weights = Row>
struct NormOperands {
  Source x, residual, gate, scale, shift;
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

/// The sums of a row's deviations d from a pivot, and of their squares.
struct Moments {
  float sum;
  float squares;

  SPOTWELD_INLINE friend Moments operator+(const Moments& a, const Moments& b) {
    return {a.sum + b.sum, a.squares + b.squares};
  }
};

/// The first pass takes zero for the pivot. If the mean is as large as the spread, LayerNorm's
/// variance cancels, and this gives a rough mean as the pivot for a second pass. Otherwise it gives
/// zero, and one pass was enough.
SPOTWELD_INLINE float second_pivot(const NormParams& p, const Moments& first) {
  if (p.statistic == Statistic::kRootMeanSquare) return 0;
  const float mean = first.sum * p.inverse_width;
  return is_finite(first.squares) && 2 * mean * first.sum < first.squares ? 0 : mean;
}

/// Normalizes deviations. After a second pass, their mean is what the first lost to rounding, so a
/// constant row gives exactly zero, and a mean far above the spread costs no accuracy.
class Standardizer {
 public:
  SPOTWELD_INLINE Standardizer(const NormParams& p, const Moments& moments) {
    float variance = moments.squares * p.inverse_width;
    if (p.statistic == Statistic::kMeanAndVariance) {
      // One Newton step makes this the true quotient wherever that is a float.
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
  // A step at a time, so that a GPU thread holds only one widened operand beside y.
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
