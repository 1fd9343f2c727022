// A row of tokens on the CPU, with the interface that draw() expects. Its passes skip every chunk
// that lies below the threshold.
#pragma once

#include <cstdint>

#include "sampling/draw.hpp"
#include "simd/access.hpp"
#include "simd/fixed_point.hpp"
#include "simd/math.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Column c of a row is in group c % kGroups.
inline constexpr int kGroups = 256;

/// The values of a row of T in memory.
template <class T>
struct StoredValues {
  static constexpr int kPrefetchBytes = 4096;

  Row row;

  SPOTWELD_INLINE bool dense() const { return row.step == 1; }
  SPOTWELD_INLINE void prefetch(Columns columns) const {
    simd::prefetch<T>(row, columns, kPrefetchBytes);
  }
  /// Lanes past the end of the row cannot be drawn.
  SPOTWELD_INLINE Floats operator()(Columns columns) const {
    return load_as<T>(row, columns).first(columns.count, -kInfinity);
  }
};

/// `Values` reads the row, as StoredValues does. sum_mass() records the mass of each of up to 128
/// segments, so that pick() has to scan only one.
template <class Values>
class RowTokens {
 public:
  RowTokens(const Values& values, std::int64_t width, const FixedPointScale& scale)
      : values_(values),
        width_(width),
        scale_(scale),
        segment_columns_(round_up(ceil_div(width, kSegments), kMinSegmentColumns)) {}

  /// Fills in the maximum of each group, and returns the row max. A NaN propagates to both.
  __attribute__((flatten, noinline)) float find_maxima(float (&maxima)[kGroups]) const {
    Floats group_maxima[kGroups / kLanes];
    for (Floats& group_max : group_maxima) group_max = Floats::all(-kInfinity);
    for_each_chunk(0, width_, values_.dense(), [&](Columns columns) {
      values_.prefetch(columns);
      Floats& group_max =
          group_maxima[static_cast<std::uint64_t>(columns.first) % kGroups / kLanes];
      group_max = max_or_nan(group_max, values_(columns));
    });
    __builtin_memcpy(maxima, group_maxima, sizeof maxima);
    for (const Floats& group_max : group_maxima) {
      group_maxima[0] = max_or_nan(group_maxima[0], group_max);
    }
    return largest_lane(group_maxima[0]);
  }

  /// Calls `run(token)` for each token at or above `threshold`, in column order.
  template <class Run>
  __attribute__((flatten, noinline)) void for_each(float threshold, Run run) const {
    for_each_chunk_above(0, width_, threshold, [&](Columns columns, const Floats& x) {
      for (std::uint32_t lanes = lanes_at_least(x, threshold); lanes != 0; lanes &= lanes - 1) {
        run(token_at(columns, x, __builtin_ctz(lanes)));
      }
    });
  }

  /// Runs a radix select over the row, and returns its top-k threshold.
  float radix_select(RadixSelect search) const {
    search.finish([&](auto count) {
      for_each(search.threshold(), [&](const Token& token) { count(token.value); });
    });
    return search.threshold();
  }

  std::uint64_t sum_mass(const TokenWeights& weights, float threshold) {
    std::uint64_t total = 0;
    for (std::int64_t begin = 0; begin < width_; begin += segment_columns_) {
      total += segment_mass_[begin / segment_columns_] =
          masses_of(begin, segment_columns_, weights, threshold).total();
    }
    return total;
  }

  Token pick(const TokenWeights& weights, float threshold, std::uint64_t point) const {
    const std::int64_t segments = ceil_div(width_, segment_columns_);
    std::int64_t begin = find_interval(segment_mass_, segments - 1, point) * segment_columns_;
    for (;; begin += kLanes) {
      const FixedPointSums masses = masses_of(begin, kLanes, weights, threshold);
      if (point >= masses.total() && begin + kLanes < width_) {
        point -= masses.total();
        continue;
      }
      const Columns columns = chunk_at(begin, width_);
      return token_at(columns, values_(columns), find_interval(masses, columns.count - 1, point));
    }
  }

 protected:
  Values values_;
  std::int64_t width_;
  FixedPointScale scale_;

 private:
  static constexpr int kSegments = 128;
  static constexpr int kMinSegmentColumns = 8 * kLanes;

  SPOTWELD_INLINE static Token token_at(Columns columns, const Floats& x, int lane) {
    return {x[lane], static_cast<std::uint32_t>(columns.first + lane)};
  }

  /// Calls `run(columns, values)` for each chunk that has a value at or above `threshold`.
  template <class Run>
  void for_each_chunk_above(std::int64_t begin, std::int64_t end, float threshold, Run run) const {
    for_each_chunk(begin, end < width_ ? end : width_, values_.dense(), [&](Columns columns) {
      const Floats x = values_(columns);
      if (lanes_at_least(x, threshold) != 0) run(columns, x);
    });
  }

  __attribute__((flatten, noinline)) FixedPointSums masses_of(std::int64_t begin,
                                                              std::int64_t count,
                                                              const TokenWeights weights,
                                                              float threshold) const {
    FixedPointSums masses(scale_);
    for_each_chunk_above(begin, begin + count, threshold,
                         [&](Columns, const Floats& x) { masses.add(weights.of(x, threshold)); });
    return masses;
  }

  std::int64_t segment_columns_;
  std::uint64_t segment_mass_[kSegments];
};

inline RowTokens<StoredValues<Float32>> tokens_of(float* values, std::int64_t count,
                                                  const FixedPointScale& scale) {
  return {{{reinterpret_cast<std::byte*>(values), 1, DType::kFloat32, true}}, count, scale};
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
