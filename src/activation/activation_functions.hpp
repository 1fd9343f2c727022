// SiLU and the two GELUs, written once for the Floats types of the CPU and the GPU. The matmul
// epilogues use them too.
//
// No formula subtracts nearly equal terms, so the tiny results of negative inputs keep their
// relative accuracy.
#pragma once

#include "core/common.hpp"
#include "spotweld/activation.hpp"

namespace spotweld {

/// x / (1 + 2^exponent), which is x * sigmoid(z) for exponent = -z * log2(e).
template <class Values>
SPOTWELD_INLINE Values times_sigmoid(const Values& x, const Values& exponent) {
  return x * reciprocal(exp2(exponent) + x.all(1));
}

template <class Values>
SPOTWELD_INLINE Values silu(const Values& x) {
  return times_sigmoid(x, x * x.all(-kLog2E));
}

/// x * (1 + tanh(u)) / 2 with u = sqrt(2 / pi) * (x + 0.044715 x^3), computed as x * sigmoid(2u).
template <class Values>
SPOTWELD_INLINE Values tanh_gelu(const Values& x) {
  constexpr double kLinear = -2.302208198144325;  // -2 sqrt(2 / pi) log2(e)
  return times_sigmoid(x, x * fma(x * x, x.all(kLinear * 0.044715), x.all(kLinear)));
}

/// The erf GELU, computed as max(x, 0) - t * Q(t), where t = |x| and Q is the upper tail of the
/// normal distribution. Q(t) * exp(t^2 / 2) is approximated by a polynomial in u = 1 / (t + 3.875),
/// fitted to a relative error of 2^-22 * (1 + t^2 / 4).
template <class Values>
SPOTWELD_INLINE Values exact_gelu(const Values& x) {
  // Q is 0 in FP32 from t = 15 on, and an infinite t would give NaN.
  const Values t = magnitude_up_to(x, 15);
  const Values u = reciprocal(t + x.all(3.875F));
  const auto horner = [&](float highest, auto... rest) {
    Values sum = x.all(highest);
    ((sum = fma(sum, u, x.all(rest))), ...);
    return sum;
  };
  const Values minus_ratio = u * horner(1014.789F, -853.16626F, 120.323715F, -42.3793106F,
                                        -3.75342488F, -1.62131965F, -0.397673011F);
  return fma(minus_ratio * t, exp2(t * t * x.all(-kLog2E / 2)), positive_part(x));
}

/// Applies `function`, which must not be kNone.
template <class Values>
SPOTWELD_INLINE Values activate(Activation function, const Values& x) {
  if (function == Activation::kSilu) return silu(x);
  return function == Activation::kGelu ? exact_gelu(x) : tanh_gelu(x);
}

}  // namespace spotweld
