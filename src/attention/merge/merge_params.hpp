// The parameters and back ends of merge_attention(), and its formula.
#pragma once

#include <cmath>

#include "core/formats.hpp"
#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"

namespace spotweld::fmha {

/// A row of the grid is one head of one query, and its row of an LSE is one float.
struct MergeParams {
  RowGrid grid = {};
  Rows out_a, lse_a, out_b, lse_b, out, lse;
};

/// Joins two parts of one row. Each is weighed by exp(its LSE - the joined LSE). Only the
/// difference of the two LSEs is exponentiated, so they may be of any size.
class RowMerge {
 public:
  SPOTWELD_INLINE RowMerge(float lse_a, float lse_b)
      : has_a_(magnitude(lse_a) != kInfinity), has_b_(magnitude(lse_b) != kInfinity) {
    if (!has_a_) lse_a = -kInfinity;
    if (!has_b_) lse_b = -kInfinity;
    const bool a_is_larger = lse_a > lse_b;
    larger_lse_ = a_is_larger ? lse_a : lse_b;
    ratio_ = has_a_ || has_b_ ? expf(-magnitude(lse_a - lse_b)) : 0;
    const float larger_weight = 1 / (1 + ratio_), smaller_weight = ratio_ * larger_weight;
    weight_a_ = a_is_larger ? larger_weight : smaller_weight;
    weight_b_ = a_is_larger ? smaller_weight : larger_weight;
  }

  SPOTWELD_INLINE float lse() const { return larger_lse_ + log1pf(ratio_); }

  /// Joins columns of the two outputs, as the Floats of the CPU or the GPU. An empty part is left
  /// out, because a NaN in it would survive a weight of 0.
  template <class Values>
  SPOTWELD_INLINE Values operator()(const Values& a, const Values& b) const {
    return (has_a_ ? a * Values::all(weight_a_) : Values::all(0)) +
           (has_b_ ? b * Values::all(weight_b_) : Values::all(0));
  }

 private:
  bool has_a_, has_b_;
  float larger_lse_;
  float ratio_;  ///< The smaller weight over the larger.
  float weight_a_, weight_b_;
};

template <simd::Isa>
void merge_attention_cpu(const MergeParams& p);

void merge_attention_cuda(const MergeParams& p, const gpu::Queue& queue);

}  // namespace spotweld::fmha
