// Finding the k-th largest of many floats with no sort: a radix selection that each back end
// drives with its own way to fill a histogram.
#pragma once

#include <cstdint>
#include <limits>

#include "core/formats.hpp"
#include "spotweld/dtype.hpp"

namespace spotweld {

inline constexpr float kLowestFinite = std::numeric_limits<float>::lowest();

/// An integer that orders as the float does. Both zeros have the key of +0.
SPOTWELD_INLINE std::uint32_t ordered_key(float value) {
  const std::uint32_t bits = bits_of(value + 0.0F);
  return bits > kMagnitudeMask ? ~bits : bits | ~kMagnitudeMask;
}

SPOTWELD_INLINE float from_ordered_key(std::uint32_t key) {
  return from_bits(key > kMagnitudeMask ? key & kMagnitudeMask : ~key);
}

/// The float for which `x >= it` means `x > value`. For +inf that is NaN.
SPOTWELD_INLINE float just_above(float value) {
  const float next = from_ordered_key(ordered_key(value) + 1);
  return next == value ? 0x1p-126F : next;  // A CPU can be set to take subnormals for zero.
}

/// The first of `count` lengths, laid end to end, that covers `point`, or else `count`. What is
/// left of `point` is how far into it that is.
template <class Lengths, class Int>
SPOTWELD_INLINE int land(const Lengths& lengths, std::int64_t count, Int& point) {
  int item = 0;
  while (item < count && point >= lengths[item]) point -= lengths[item++];
  return item;
}

/// Looks for a floor that keeps the values with fewer than k above them, and nothing else.
///
/// It has a range of keys that the k-th value should be in, cut into bins from the top down. Until
/// it is done(), count the values in each bin and tell it where number rank() landed.
class KthSearch {
 public:
  static constexpr unsigned kBins = 256;

  /// The values are of `dtype`, and at most `peak`. Those below `lowest` are never kept. `guess` is
  /// between the two, and saves the most rounds if it is a little under the k-th.
  SPOTWELD_INLINE KthSearch(std::uint32_t k, DType dtype, float lowest, float guess, float peak)
      : rank_(k - 1),
        spare_bits_(dtype == DType::kBFloat16  ? 16
                    : dtype == DType::kFloat16 ? 13
                                               : 0),
        lowest_(ordered_key(lowest)) {
    search(ordered_key(guess), ordered_key(peak));
  }

  SPOTWELD_INLINE bool done() const { return done_; }
  /// The bottom of the range, and in the end the result.
  SPOTWELD_INLINE float floor() const { return from_ordered_key(bottom_); }
  /// The place of the k-th value among those in the range, from 0 at the top.
  SPOTWELD_INLINE std::uint32_t rank() const { return rank_; }

  /// kBins for a value, or its key, outside the range.
  SPOTWELD_INLINE unsigned bin_of(float value) const { return bin_of(ordered_key(value)); }
  SPOTWELD_INLINE unsigned bin_of(std::uint32_t key) const {
    const std::uint32_t depth = top_ - key;
    return depth <= top_ - bottom_ ? depth >> shift_ : kBins;
  }

  /// The k-th value is number `within` of the `count` in `bin`.
  SPOTWELD_INLINE void landed_in(unsigned bin, std::uint32_t within, std::uint32_t count) {
    const std::uint32_t top = top_ - (bin << shift_);
    const std::uint32_t depth = (1U << shift_) - 1;
    done_ = within + 1 == count || shift_ <= spare_bits_;  // All are kept, or all are equal.
    rank_ = within;
    search(top - bottom_ > depth ? top - depth : bottom_, top);
  }

  /// It is number `beyond` of the values under the range, if there are so many.
  SPOTWELD_INLINE void landed_below(std::uint32_t beyond) {
    done_ = bottom_ <= lowest_;
    rank_ = beyond;
    if (!done_) search(lowest_, bottom_ - 1);
  }

  /// Does all that on one thread. `sweep(count)` calls `count(value)` for those from floor() up.
  template <class Sweep>
  void finish(Sweep sweep) {
    while (!done_) {
      std::uint32_t counts[kBins + 1] = {};
      sweep([&](float value) { ++counts[bin_of(value)]; });
      std::uint32_t within = rank_;
      const unsigned bin = land(counts, kBins, within);
      bin < kBins ? landed_in(bin, within, counts[bin]) : landed_below(within);
    }
  }

 private:
  SPOTWELD_INLINE void search(std::uint32_t bottom, std::uint32_t top) {
    bottom_ = bottom;
    top_ = top;
    const std::uint32_t depth = (top - bottom) | (kBins - 1);
#ifdef __CUDA_ARCH__
    shift_ = __clz(kBins - 1) - __clz(depth);
#else
    shift_ = __builtin_clz(kBins - 1) - __builtin_clz(depth);
#endif
  }

  std::uint32_t rank_;
  int spare_bits_;  ///< The low bits of FP32 that the dtype does not have.
  std::uint32_t lowest_;
  std::uint32_t bottom_ = 0;
  std::uint32_t top_ = 0;
  int shift_ = 0;
  bool done_ = false;
};

}  // namespace spotweld
