// The arithmetic of a norm, written once for every kernel.
//
// A kernel brings the data: `read(operand)` gives the FP32 values of the columns at hand, as a
// vector type with +, -, *, fma and all(). The branches go the same way for a whole launch.
#pragma once

#include "core/common.hpp"
#include "core/formats.hpp"
#include "norm/norm_params.hpp"

namespace spotweld {

/// The operands that differ from row to row, as rows or as data that is already on its way.
template <class Source>
struct NormOperands {
  Source x, residual, gate, scale, shift;
};

template <class Index>
SPOTWELD_INLINE NormOperands<Row> operands_of(const NormParams& p, const Index& index) {
  return {p.x[index], p.residual[index], p.gate[index], p.scale[index], p.shift[index]};
}

/// r = residual + x * (gate + gate_bias) * input_scale
template <class Source, class Read>
SPOTWELD_INLINE auto residual_sum(const NormParams& p, const NormOperands<Source>& row,
                                  float input_scale, Read read) {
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

/// LayerNorm's statistics by the corrected two-pass method. The first pass gives a rough mean, and
/// the second sums the deviations d from it, and their squares. The mean of d is what the first
/// pass lost to rounding, so a constant row normalizes to exactly zero, and a mean far above the
/// spread costs no accuracy.
class Standardizer {
 public:
  SPOTWELD_INLINE Standardizer(const NormParams& p, float sum_d, float sum_dd) {
    // One Newton step makes this the true quotient wherever that is a float.
    const float estimate = sum_d * p.inverse_width;
    const float remainder = __builtin_fmaf(-estimate, p.width, sum_d);
    mean_d_ = __builtin_fmaf(remainder, p.inverse_width, estimate);
    const float variance = at_least(sum_dd * p.inverse_width - mean_d_ * mean_d_, 0);
#ifdef __CUDA_ARCH__
    inverse_std_ = rsqrtf(variance + p.eps);
#else
    inverse_std_ = 1 / __builtin_sqrtf(variance + p.eps);
#endif
    if (!is_finite(sum_dd))
      inverse_std_ = from_bits(kNanBits);  // Or overflow would pass for zeros.
  }

  template <class Values>
  SPOTWELD_INLINE Values operator()(const Values& d) const {
    return (d - d.all(mean_d_)) * d.all(inverse_std_);
  }

 private:
  float mean_d_;
  float inverse_std_;
};

/// y = (n * weight + bias) * (1 + scale + scale_bias) + shift + shift_bias
template <class Source, class Values, class Read>
SPOTWELD_INLINE Values modulate(const NormParams& p, const NormOperands<Source>& row, Values y,
                                Read read) {
  // A step at a time, so that a GPU thread holds only one widened operand beside y.
  if (p.weight) y = y * read(p.weight);
  if (p.bias) y = y + read(p.bias);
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
