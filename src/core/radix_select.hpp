// Radix selection: finds the k-th largest of many floats without sorting them. This file holds the
// logic that the CPU and the GPU share. Each back end builds the histograms in its own way.
#pragma once

#include <cstdint>
#include <limits>

#include "core/formats.hpp"
#include "spotweld/dtype.hpp"

namespace spotweld {

inline constexpr float kLowestFinite = std::numeric_limits<float>::lowest();

/// Maps a float to an unsigned key with the same order. Both zeros get the key of +0.
SPOTWELD_INLINE std::uint32_t ordered_key(float value) {
  const std::uint32_t bits = bits_of(value + 0.0F);
  return bits > kMagnitudeMask ? ~bits : bits | ~kMagnitudeMask;
}

SPOTWELD_INLINE float from_ordered_key(std::uint32_t key) {
  return from_bits(key > kMagnitudeMask ? key & kMagnitudeMask : ~key);
}

/// Returns the next float above `value`, so `x >= next_up(value)` means `x > value`. For +inf the
/// result is NaN, which no `x` reaches.
SPOTWELD_INLINE float next_up(float value) {
  const float next = from_ordered_key(ordered_key(value) + 1);
  // A CPU in denormals-are-zero mode sees the float after 0 as 0, so use the smallest normal one.
  return next == value ? 0x1p-126F : next;
}

/// Lays `count` intervals end to end and returns the index of the one that contains `point`, or
/// `count` if none does. On return, `point` is the offset from the start of that interval, or from
/// the end of the last.
template <class Lengths, class Int>
SPOTWELD_INLINE int find_interval(const Lengths& lengths, std::int64_t count, Int& point) {
  int item = 0;
  while (item < count && point >= lengths[item]) point -= lengths[item++];
  return item;
}

/// Finds a top-k threshold. A value is at or above the threshold exactly if fewer than k values are
/// greater than it, so ties with the k-th value are kept.
///
/// The state is a range of keys that should contain the k-th value, cut into kBins bins with bin 0
/// at the top. Until done(), the caller runs rounds of three steps:
/// 1. Count the values in each bin, using bin_of().
/// 2. Find the bin that holds the value of rank(), counting from the top.
/// 3. Call narrow_to_bin(), or continue_below() if the range holds too few values.
class RadixSelect {
 public:
  static constexpr unsigned kBins = 256;

  /// The values came from `dtype`, and none exceeds `highest`. Values below `lowest` are never
  /// kept. The first round searches from `guess`, which lies between the two, up to `highest`. A
  /// guess a little below the k-th value saves the most rounds.
  SPOTWELD_INLINE RadixSelect(std::uint32_t k, DType dtype, float lowest, float guess,
                              float highest)
      : rank_(k - 1),
        unused_bits_(dtype == DType::kBFloat16  ? 16
                     : dtype == DType::kFloat16 ? 13
                                                : 0),
        lowest_(ordered_key(lowest)) {
    set_range(ordered_key(guess), ordered_key(highest));
  }

  SPOTWELD_INLINE bool done() const { return done_; }
  /// The bottom of the current range. Once done(), this is the result.
  SPOTWELD_INLINE float threshold() const { return from_ordered_key(bottom_); }
  /// The rank of the k-th value among the values in the range, where the largest has rank 0.
  SPOTWELD_INLINE std::uint32_t rank() const { return rank_; }

  /// Returns the bin of a value or of its key, or kBins if that is outside the range.
  SPOTWELD_INLINE unsigned bin_of(float value) const { return bin_of(ordered_key(value)); }
  SPOTWELD_INLINE unsigned bin_of(std::uint32_t key) const {
    const std::uint32_t below_top = top_ - key;
    return below_top <= top_ - bottom_ ? below_top >> shift_ : kBins;
  }

  /// Ends a round in which the k-th value had rank `rank_in_bin` among the `count` values in `bin`.
  SPOTWELD_INLINE void narrow_to_bin(unsigned bin, std::uint32_t rank_in_bin, std::uint32_t count) {
    const std::uint32_t top = top_ - (bin << shift_);
    const std::uint32_t span = (1U << shift_) - 1;
    // The search is over if all of the bin's values are kept, or if they must all be equal.
    done_ = rank_in_bin + 1 == count || shift_ <= unused_bits_;
    rank_ = rank_in_bin;
    set_range(top - bottom_ > span ? top - span : bottom_, top);
  }

  /// Ends a round in which the range held too few values. The k-th value, if it exists, has rank
  /// `rank_below` among the values below the range.
  SPOTWELD_INLINE void continue_below(std::uint32_t rank_below) {
    done_ = bottom_ <= lowest_;
    rank_ = rank_below;
    if (!done_) set_range(lowest_, bottom_ - 1);
  }

  /// Runs all the rounds on one CPU thread. `sweep(count)` must call `count(value)` for at least
  /// every value at or above threshold().
  template <class Sweep>
  void finish(Sweep sweep) {
    while (!done_) {
      std::uint32_t counts[kBins + 1] = {};
      sweep([&](float value) { ++counts[bin_of(value)]; });
      std::uint32_t rank_in_bin = rank_;
      const unsigned bin = find_interval(counts, kBins, rank_in_bin);
      bin < kBins ? narrow_to_bin(bin, rank_in_bin, counts[bin]) : continue_below(rank_in_bin);
    }
  }

 private:
  SPOTWELD_INLINE void set_range(std::uint32_t bottom, std::uint32_t top) {
    bottom_ = bottom;
    top_ = top;
    const std::uint32_t span = (top - bottom) | (kBins - 1);
#ifdef __CUDA_ARCH__
    shift_ = __clz(kBins - 1) - __clz(span);
#else
    shift_ = __builtin_clz(kBins - 1) - __builtin_clz(span);
#endif
  }

  std::uint32_t rank_;
  int unused_bits_;  ///< How many low mantissa bits of FP32 the dtype lacks.
  std::uint32_t lowest_;
  std::uint32_t bottom_ = 0;
  std::uint32_t top_ = 0;
  int shift_ = 0;  ///< A bin is 2^shift_ keys wide.
  bool done_ = false;
};

}  // namespace spotweld
