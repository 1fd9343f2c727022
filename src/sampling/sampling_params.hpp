// What the sampler's entry point hands to its back ends, and how they read and answer it.
#pragma once

#include <cstdint>

#include "core/fault.hpp"
#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "sampling/draw.hpp"
#include "sampling/philox.hpp"
#include "simd/isa.hpp"

namespace spotweld {

inline constexpr float kGreedyBelow = 1e-5F;  ///< A temperature.

union Number {
  float real;
  std::int64_t integer;
};

/// An element of a tensor if there is one, or else a constant.
struct Option {
  /// Those from kSeed on belong to a request, and the others to its source.
  enum Name : std::uint8_t { kTemperature, kTopK, kTopP, kMinP, kSeed, kOffset, kCount };

  Rows rows;
  Number constant = {};

  /// `row` is one of `rows`.
  SPOTWELD_INLINE Number read(const Row& row) const {
    if (!row) return constant;
    switch (row.dtype) {
      case DType::kFloat32: return {.real = *row.as<float>()};
      case DType::kFloat16: return {.real = decode_f16(*row.as<std::uint16_t>())};
      case DType::kBFloat16: return {.real = decode_bf16(*row.as<std::uint16_t>())};
      default: return {.integer = row.index_at(0)};
    }
  }
};

/// One token to draw.
struct Request {
  std::int64_t number;
  RowIndex own;     ///< Of its key and its results.
  RowIndex source;  ///< Of its logits and its filters.
  bool has_source;
};

/// Where a request's results go.
struct Reply {
  SPOTWELD_INLINE void answer(const Token& token, float peak, std::uint64_t raw_mass,
                              const MassScale& scale) const {
    write(token.column, true);
    if (logprob) *logprob = log_probability(token.value, peak, raw_mass, scale);
  }

  SPOTWELD_INLINE void refuse() const {
    write(0, false);
    if (logprob) *logprob = from_bits(kNanBits);
  }

  SPOTWELD_INLINE void write(std::uint32_t column, bool is_valid) const {
    wide ? void(*static_cast<std::int64_t*>(id) = column)
         : void(*static_cast<std::uint32_t*>(id) = column);
    if (valid) *valid = is_valid;
  }

  void* id;
  bool wide;  ///< The id is int64.
  float* logprob;
  bool* valid;
};

struct SamplingParams {
  RowGrid grid = {};
  Rows logits;
  Rows sources;  ///< If present: for each request, which of the `source_rows` it draws from.
  MassScale scale;
  /// A row's subsequence is `first_row` plus its number in the grid, or else always 0.
  bool rows_differ = true;
  std::int64_t first_row = 0;

  // FlashInfer's variants.
  std::int64_t source_rows = 0;
  bool probabilities = false;
  bool joint = false;  ///< Top-p is a share of the whole row.

  Option options[Option::kCount];
  Rows ids, logprob, valid;
  FaultSink faults;

  template <class Int>
  SPOTWELD_INLINE Request request(Int number) const {
    const RowIndexOf<Int> place = grid.locate(number);
    const RowIndex own{place.along[0], place.along[1], place.along[2]};
    if (!sources) return {number, own, own, true};
    const std::int64_t source = sources[own].index_at(0);
    const bool exists = source >= 0 && source < source_rows;
    return {number, own, {exists ? source : 0, 0, 0}, exists};
  }

  SPOTWELD_INLINE Row row_of(int option, const Request& request) const {
    RowIndex index = request.own;
    if (option < Option::kSeed) index = request.source;
    return options[option].rows[index];
  }

  SPOTWELD_INLINE static bool is_share(float value) { return value >= 0 && value <= 1; }

  /// From the value of each option.
  SPOTWELD_INLINE Rules rules(const Request& request, const Number* values) const {
    constexpr float kHottest = 1e37F;  // Its reciprocal is still a normal float.
    const float t = values[Option::kTemperature].real;
    const std::int64_t k = values[Option::kTopK].integer;
    const float p = values[Option::kTopP].real;
    const float least = values[Option::kMinP].real;
    const bool greedy = t < kGreedyBelow;
    const float temperature = greedy ? 1 : at_most(t, kHottest);
    const bool only_largest = greedy || p == 0;
    return {.top_k = static_cast<std::uint32_t>(only_largest              ? 1
                                                : k > 0 && k < grid.width ? k
                                                                          : 0),
            .top_p = only_largest ? 1 : p,
            .min_p = least,
            .temperature = temperature,
            .sharpness = kLog2E / temperature,
            .valid = request.has_source && t >= 0 && is_share(p) && is_share(least),
            .greedy = greedy};
  }

  SPOTWELD_INLINE RandomStream stream(const Request& request, const Number* values) const {
    return {static_cast<std::uint64_t>(values[Option::kSeed].integer),
            static_cast<std::uint64_t>(values[Option::kOffset].integer),
            static_cast<std::uint32_t>(rows_differ ? first_row + request.number : 0)};
  }

  SPOTWELD_INLINE float lowest() const { return Weights::lowest(probabilities); }

  /// False for a peak of NaN too.
  SPOTWELD_INLINE bool can_draw(const Rules& rules, float peak) const {
    return rules.valid && peak >= lowest();
  }

  /// For a request that cannot be drawn. A caller that takes `valid` learns of a bad row there.
  SPOTWELD_INLINE void report(const Request& request, const Number* values, float peak) const {
    if (!request.has_source) {
      const std::int64_t source = sources[request.own].index_at(0);
      return faults.report(Fault::of_index(Fault::kSourceRow, source, source_rows));
    }
    if (valid) return;
    const Fault::Kind no_token = probabilities ? Fault::kNoProbability : Fault::kNoLogit;
    const Fault::Kind nan = probabilities ? Fault::kNanProbabilities : Fault::kNanLogits;
    const Fault::Kind kind = !(values[Option::kTemperature].real >= 0) ? Fault::kTemperature
                             : !is_share(values[Option::kTopP].real)   ? Fault::kTopP
                             : !is_share(values[Option::kMinP].real)   ? Fault::kMinP
                             : is_nan(peak)                            ? nan
                                                                       : no_token;
    faults.report(
        {.kind = kind, .value = sources ? request.source.along[0] : first_row + request.number});
  }

  /// The mass of a whole row at temperature 1, or 0 if nothing needs it.
  template <class Tokens>
  SPOTWELD_INLINE std::uint64_t raw_mass(Tokens& row, float peak) const {
    return logprob || joint ? row.weigh(Weights(probabilities, peak), lowest()) : 0;
  }

  SPOTWELD_INLINE Reply reply_to(const Request& request) const {
    return {ids[request.own].data, ids.first.dtype == DType::kInt64,
            logprob ? logprob[request.own].as<float>() : nullptr,
            valid ? valid[request.own].as<bool>() : nullptr};
  }
};

template <simd::Isa>
void sample_cpu(const SamplingParams& p);

void sample_in_clusters(const SamplingParams& p, const gpu::Queue& queue);

}  // namespace spotweld
