// The activations' arithmetic, for the Floats of either back end. No formula subtracts near-equal
// terms, so the tiny results of negative inputs keep their relative accuracy.
#pragma once

#include "core/common.hpp"
#include "spotweld/activation.hpp"

namespace spotweld {

/// x / (1 + 2^exponent)
template <class Values>
SPOTWELD_INLINE Values times_sigmoid(const Values& x, const Values& exponent) {
  return x * one_over(two_to_the(exponent) + x.all(1));
}

template <class Values>
SPOTWELD_INLINE Values silu(const Values& x) {
  return times_sigmoid(x, x * x.all(-kLog2E));
}

/// By (1 + tanh(u)) / 2 = sigmoid(2 u).
template <class Values>
SPOTWELD_INLINE Values tanh_gelu(const Values& x) {
  constexpr double kLinear = -2.302208198144325;  // -2 sqrt(2 / pi) log2(e)
  return times_sigmoid(x, x * fma(x * x, x.all(kLinear * 0.044715), x.all(kLinear)));
}

/// max(x, 0) - t Q(t), with t = |x| and Q the normal distribution's tail. Q(t) exp(t^2 / 2) is a
/// polynomial in u = 1 / (t + 3.875), fitted to a relative error of 2^-22 * (1 + t^2 / 4).
template <class Values>
SPOTWELD_INLINE Values exact_gelu(const Values& x) {
  const Values t = magnitude_up_to(x, 15);  // Q is zero from here, and infinity would give NaN.
  const Values u = one_over(t + x.all(3.875F));
  const auto horner = [&](float highest, auto... rest) {
    Values sum = x.all(highest);
    ((sum = fma(sum, u, x.all(rest))), ...);
    return sum;
  };
  const Values minus_ratio = u * horner(1014.789F, -853.16626F, 120.323715F, -42.3793106F,
                                        -3.75342488F, -1.62131965F, -0.397673011F);
  return fma(minus_ratio * t, two_to_the(t * t * x.all(-kLog2E / 2)), positive_part(x));
}

/// `function` is not kNone.
template <class Values>
SPOTWELD_INLINE Values activate(Activation function, const Values& x) {
  if (function == Activation::kSilu) return silu(x);
  return function == Activation::kGelu ? exact_gelu(x) : tanh_gelu(x);
}

}  // namespace spotweld
