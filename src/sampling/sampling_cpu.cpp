// The sampler on the CPU, with one thread per row. It follows the algorithm in sampling_cluster.cu.
//
// The first pass finds the maxima of 256 groups, where column c is in group c % 256. For a small k,
// the k-th largest of those maxima is a lower bound that few tokens reach, and the remaining work
// is done on a list of these candidates. Otherwise it is done on the row, in passes that skip every
// chunk that lies below the threshold.
#include "sampling/sampling_params.hpp"
#include "simd/access.hpp"
#include "simd/fixed_point.hpp"
#include "simd/math.hpp"
#include "simd/parallel.hpp"

namespace spotweld {
namespace {

using namespace simd;

constexpr int kGroups = 256;
constexpr int kMaxCandidates = 1024;

/// A row of T, with the interface that draw() expects. sum_mass() records the mass of each of up to
/// 128 segments, so that pick() has to scan only one.
template <class T>
class Tokens {
 public:
  Tokens(const Row& row, std::int64_t width, const FixedPointScale& scale)
      : row_(row),
        width_(width),
        segment_columns_(round_up(ceil_div(width, kSegments), kMinSegmentColumns)),
        scale_(scale) {}

  /// Fills in the maximum of each group, and returns the row max. A NaN propagates to both.
  __attribute__((flatten, noinline)) float find_maxima(float (&maxima)[kGroups]) const {
    Floats group_maxima[kGroups / kLanes];
    for (Floats& group_max : group_maxima) group_max = Floats::all(-kInfinity);
    for_each_chunk(0, width_, row_.step == 1, [&](Columns columns) {
      prefetch<T>(row_, columns, kPrefetchBytes);
      Floats& group_max =
          group_maxima[static_cast<std::uint64_t>(columns.first) % kGroups / kLanes];
      group_max = max_or_nan(group_max, values_of(columns));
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
      return token_at(columns, values_of(columns), find_interval(masses, columns.count - 1, point));
    }
  }

 private:
  static constexpr int kSegments = 128;
  static constexpr int kMinSegmentColumns = 8 * kLanes;
  static constexpr int kPrefetchBytes = 4096;

  SPOTWELD_INLINE static Token token_at(Columns columns, const Floats& x, int lane) {
    return {x[lane], static_cast<std::uint32_t>(columns.first + lane)};
  }

  SPOTWELD_INLINE Floats values_of(Columns columns) const {
    return load_as<T>(row_, columns).first(columns.count, -kInfinity);
  }

  /// Calls `run(columns, values)` for each chunk that has a value at or above `threshold`.
  template <class Run>
  void for_each_chunk_above(std::int64_t begin, std::int64_t end, float threshold, Run run) const {
    for_each_chunk(begin, end < width_ ? end : width_, row_.step == 1, [&](Columns columns) {
      const Floats x = values_of(columns);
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

  Row row_;
  std::int64_t width_;
  std::int64_t segment_columns_;
  FixedPointScale scale_;
  std::uint64_t segment_mass_[kSegments];
};

Tokens<Float32> tokens_of(float* values, std::int64_t count, const FixedPointScale& scale) {
  return {{reinterpret_cast<std::byte*>(values), 1, DType::kFloat32, true}, count, scale};
}

template <class T>
void sample_row(const SamplingParams& p, const Request& request) {
  OptionValue options[Option::kCount];
  for (int name = 0; name < Option::kCount; ++name) {
    options[name] = p.options[name].read(p.row_of(name, request));
  }
  const RowOptions resolved = p.resolve(request, options);
  Tokens<T> row(p.logits[request.source], p.grid.width, p.scale);
  float maxima[kGroups];
  const float row_max = row.find_maxima(maxima);
  if (!p.can_draw(resolved, row_max)) {
    p.outputs_of(request).write_invalid();
    return p.report(request, options, row_max);
  }

  const std::uint64_t raw_mass = p.raw_mass(row, row_max);
  const auto top_k_threshold = [&](const auto& tokens, std::uint32_t k, float guess) {
    return k == 1 ? row_max
                  : tokens.radix_select({k, p.logits.first.dtype, p.lowest(), guess, row_max});
  };
  const auto draw_from = [&](auto& tokens, float threshold) {
    const TokenWeights weights(p.probabilities, row_max, resolved.exp2_scale);
    return draw(tokens, resolved, weights, threshold, p.joint ? raw_mass : 0,
                [&](std::uint32_t pick) { return p.stream(request, options).bits(pick); });
  };
  const auto write_token = [&](const Token& token) {
    p.outputs_of(request).write_token(token, row_max, raw_mass, p.scale);
  };
  if (resolved.top_k == 0) return write_token(draw_from(row, p.lowest()));

  const std::uint32_t groups = resolved.top_k < kGroups ? resolved.top_k : kGroups;
  const float bound = top_k_threshold(tokens_of(maxima, kGroups, p.scale), groups, p.lowest());
  if (resolved.top_k <= kGroups) {
    float values[kMaxCandidates + 1];
    std::uint32_t columns[kMaxCandidates + 1];
    int count = 0;
    row.for_each(bound, [&](const Token& token) {
      if (count > kMaxCandidates) return;
      values[count] = token.value;
      columns[count++] = token.column;
    });
    if (count <= kMaxCandidates) {
      Tokens<Float32> candidates = tokens_of(values, count, p.scale);
      const Token token = draw_from(candidates, top_k_threshold(candidates, resolved.top_k, bound));
      return write_token({token.value, columns[token.column]});
    }
  }
  write_token(draw_from(row, top_k_threshold(row, resolved.top_k, bound)));
}

}  // namespace

template <>
void sample_cpu<kThisIsa>(const SamplingParams& p) {
  with_dtype(p.logits.first.dtype, [&]<class T> {
    for_each_task(p.grid.rows, p.grid.rows * p.grid.width,
                  [&](std::int64_t number) { sample_row<T>(p, p.request(number)); });
  });
}

}  // namespace spotweld
