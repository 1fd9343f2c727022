// The sampler on the CPU, a thread to a row. One pass finds the maxima of interleaved groups of
// columns. With a small k, the k-th of those is a bound that few tokens reach, and the rest of the
// work is on a list of them. Otherwise it is on the row, in passes that skip what they can.
#include "sampling/sampling_params.hpp"
#include "simd/access.hpp"
#include "simd/masses.hpp"
#include "simd/math.hpp"
#include "simd/parallel.hpp"

namespace spotweld {
namespace {

using namespace simd;

constexpr int kGroups = 256;
constexpr int kListCapacity = 1024;

/// A row of T, as the `Tokens` of draw().
template <class T>
class Tokens {
 public:
  Tokens(const Row& row, std::int64_t width, const MassScale& scale)
      : row_(row),
        width_(width),
        segment_columns_(round_up(ceil_div(width, kSegments), kMinSegmentColumns)),
        scale_(scale) {}

  /// Fills in the maximum of each group, and returns the row's. Both are NaN if a value is.
  __attribute__((flatten, noinline)) float find_maxima(float (&maxima)[kGroups]) const {
    Floats largest[kGroups / kLanes];
    for (Floats& part : largest) part = Floats::all(-kInfinity);
    for_each_stretch(0, width_, row_.step == 1, [&](Columns columns) {
      prefetch<T>(row_, columns, kPrefetchBytes);
      Floats& part = largest[static_cast<std::uint64_t>(columns.first) % kGroups / kLanes];
      part = max_or_nan(part, values_of(columns));
    });
    __builtin_memcpy(maxima, largest, sizeof maxima);
    for (const Floats& part : largest) largest[0] = max_or_nan(largest[0], part);
    return largest_lane(largest[0]);
  }

  /// Calls `run(token)` for each from `floor` up, in order.
  template <class Run>
  __attribute__((flatten, noinline)) void for_each(float floor, Run run) const {
    sweep(0, width_, floor, [&](Columns columns, const Floats& x) {
      for (std::uint32_t lanes = lanes_at_least(x, floor); lanes != 0; lanes &= lanes - 1) {
        run(token_at(columns, x, __builtin_ctz(lanes)));
      }
    });
  }

  float finish(KthSearch search) const {
    search.finish([&](auto count) {
      for_each(search.floor(), [&](const Token& token) { count(token.value); });
    });
    return search.floor();
  }

  std::uint64_t weigh(const Weights& weights, float floor) {
    std::uint64_t total = 0;
    for (std::int64_t begin = 0; begin < width_; begin += segment_columns_) {
      total += by_segment_[begin / segment_columns_] =
          masses_of(begin, segment_columns_, weights, floor).total();
    }
    return total;
  }

  Token pick(const Weights& weights, float floor, std::uint64_t point) const {
    const std::int64_t segments = ceil_div(width_, segment_columns_);
    std::int64_t begin = land(by_segment_, segments - 1, point) * segment_columns_;
    for (;; begin += kLanes) {
      const LaneMasses masses = masses_of(begin, kLanes, weights, floor);
      if (point >= masses.total() && begin + kLanes < width_) {
        point -= masses.total();
        continue;
      }
      const Columns columns = stretch_at(begin, width_);
      return token_at(columns, values_of(columns), land(masses, columns.count - 1, point));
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

  /// Calls `run(columns, values)` for the stretches that have a value from `floor` up.
  template <class Run>
  void sweep(std::int64_t begin, std::int64_t end, float floor, Run run) const {
    for_each_stretch(begin, end < width_ ? end : width_, row_.step == 1, [&](Columns columns) {
      const Floats x = values_of(columns);
      if (lanes_at_least(x, floor) != 0) run(columns, x);
    });
  }

  __attribute__((flatten, noinline)) LaneMasses masses_of(std::int64_t begin, std::int64_t count,
                                                          const Weights weights,
                                                          float floor) const {
    LaneMasses masses(scale_);
    sweep(begin, begin + count, floor,
          [&](Columns, const Floats& x) { masses.add(weights.of(x, floor)); });
    return masses;
  }

  Row row_;
  std::int64_t width_;
  std::int64_t segment_columns_;
  MassScale scale_;
  std::uint64_t by_segment_[kSegments];
};

Tokens<Float32> tokens_of(float* values, std::int64_t count, const MassScale& scale) {
  return {{reinterpret_cast<std::byte*>(values), 1, DType::kFloat32, true}, count, scale};
}

template <class T>
void serve(const SamplingParams& p, const Request& request) {
  Number options[Option::kCount];
  for (int name = 0; name < Option::kCount; ++name) {
    options[name] = p.options[name].read(p.row_of(name, request));
  }
  const Rules rules = p.rules(request, options);
  Tokens<T> row(p.logits[request.source], p.grid.width, p.scale);
  float maxima[kGroups];
  const float peak = row.find_maxima(maxima);
  if (!p.can_draw(rules, peak)) {
    p.reply_to(request).refuse();
    return p.report(request, options, peak);
  }

  const std::uint64_t raw_mass = p.raw_mass(row, peak);
  const auto floor_of = [&](const auto& tokens, std::uint32_t k, float guess) {
    return k == 1 ? peak : tokens.finish({k, p.logits.first.dtype, p.lowest(), guess, peak});
  };
  const auto draw_from = [&](auto& tokens, float floor) {
    const Weights weights(p.probabilities, peak, rules.sharpness);
    return draw(tokens, rules, weights, floor, p.joint ? raw_mass : 0,
                [&](std::uint32_t pick) { return p.stream(request, options).bits(pick); });
  };
  const auto answer = [&](const Token& token) {
    p.reply_to(request).answer(token, peak, raw_mass, p.scale);
  };
  if (rules.top_k == 0) return answer(draw_from(row, p.lowest()));

  const std::uint32_t groups = rules.top_k < kGroups ? rules.top_k : kGroups;
  const float bound = floor_of(tokens_of(maxima, kGroups, p.scale), groups, p.lowest());
  if (rules.top_k <= kGroups) {
    float values[kListCapacity + 1];
    std::uint32_t columns[kListCapacity + 1];
    int count = 0;
    row.for_each(bound, [&](const Token& token) {
      if (count > kListCapacity) return;
      values[count] = token.value;
      columns[count++] = token.column;
    });
    if (count <= kListCapacity) {
      Tokens<Float32> list = tokens_of(values, count, p.scale);
      const Token token = draw_from(list, floor_of(list, rules.top_k, bound));
      return answer({token.value, columns[token.column]});
    }
  }
  answer(draw_from(row, floor_of(row, rules.top_k, bound)));
}

}  // namespace

template <>
void sample_cpu<kThisIsa>(const SamplingParams& p) {
  with_dtype(p.logits.first.dtype, [&]<class T> {
    for_each_task(p.grid.rows, p.grid.rows * p.grid.width,
                  [&](std::int64_t number) { serve<T>(p, p.request(number)); });
  });
}

}  // namespace spotweld
