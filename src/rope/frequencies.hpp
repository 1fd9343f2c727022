// RoPE's rotation frequencies, in FP64, with the linear, Llama 3 and YaRN scalings.
//
// Pair i of n has the frequency f = base^(-i / n). Every scaling has the same form: it interpolates
// between f and f / factor, with a weight that ramps linearly from 0 to 1.
#pragma once

#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

/// The defaults apply no scaling.
struct Frequencies {
  double log2_base = 0;
  double inverse_factor = 1;
  /// If this is not 0, the ramp is a function of the revolutions that a pair makes in `context`
  /// positions, as in Llama 3. Otherwise it is a function of the pair's index, as in YaRN.
  double context = 0;
  double ramp_start = 0;  ///< Where the weight of f / factor is 0.
  double ramp_slope = 0;
  double amplitude = 1;  ///< Multiplies cos and sin. It is YaRN's attention factor.

  static constexpr double kInverseTwoPi = 0.15915494309189535;

  /// The frequency of `pair`, in radians per position. `inverse_pairs` is 1 / n.
  SPOTWELD_INLINE double operator()(std::int64_t pair, double inverse_pairs) const {
    const auto index = static_cast<double>(pair);
    const double unscaled = __builtin_exp2(-index * inverse_pairs * log2_base);
    const double ramp =
        ((context != 0 ? context * kInverseTwoPi * unscaled : index) - ramp_start) * ramp_slope;
    const double weight = ramp < 0 ? 0 : ramp > 1 ? 1 : ramp;
    return unscaled * (1 - weight) + unscaled * inverse_factor * weight;
  }

  /// Sets a ramp from pair `start` to pair `end`. If the two are equal, the ramp is a step.
  void set_ramp(double start, double end) {
    ramp_start = start;
    ramp_slope = 1 / (__builtin_fabs(end - start) < 1e-6 ? 1e-3 : end - start);
  }
};

}  // namespace spotweld
