#pragma once

#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

/// RoPE's frequencies in FP64. Every scaling blends f into f / factor along a ramp.
struct Frequencies {
  double log2_base = 0;
  double inverse_factor = 1;
  /// The ramp runs over the turns that a pair makes in this many positions, or if that is zero over
  /// the pair's index. The share of f / factor is 0 at `ramp_start`.
  double context = 0;
  double ramp_start = 0;
  double ramp_slope = 0;
  double amplitude = 1;  ///< Of the cosines and sines.

  static constexpr double kTurnsInRadian = 0.15915494309189535;

  /// In radians for each position, of one pair among `1 / inverse_pairs`.
  SPOTWELD_INLINE double operator()(std::int64_t pair, double inverse_pairs) const {
    const auto index = static_cast<double>(pair);
    const double plain = __builtin_exp2(-index * inverse_pairs * log2_base);
    const double ramp =
        ((context != 0 ? context * kTurnsInRadian * plain : index) - ramp_start) * ramp_slope;
    const double share = ramp < 0 ? 0 : ramp > 1 ? 1 : ramp;
    return plain * (1 - share) + plain * inverse_factor * share;
  }

  /// YaRN's ramp from pair `start` to pair `end`, which may be the same.
  void set_ramp(double start, double end) {
    ramp_start = start;
    ramp_slope = 1 / (__builtin_fabs(end - start) < 1e-6 ? 1e-3 : end - start);
  }
};

}  // namespace spotweld
