// The parameters and back ends of the sampler, and the code with which both back ends read a row's
// options and write its results.
//
// A request is one token to draw. Its source row holds its logits and filter options. That is the
// request's own row, unless FlashInfer's `indices` select another.
#pragma once

#include <cstdint>

#include "core/fault.hpp"
#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "sampling/draw.hpp"
#include "sampling/philox.hpp"
#include "simd/isa.hpp"

namespace spotweld {

inline constexpr float kGreedyBelow = 1e-5F;  ///< A lower temperature means greedy decoding.

union OptionValue {
  float real;
  std::int64_t integer;
};

/// A sampling option: a tensor with a value for each row, or else a constant.
struct Option {
  /// The options before kSeed are indexed by the source row, and the others by the request.
  enum Name : std::uint8_t { kTemperature, kTopK, kTopP, kMinP, kSeed, kOffset, kCount };

  Rows rows;
  OptionValue constant = {};

  /// The option's value. `row` is one of `rows`.
  SPOTWELD_INLINE OptionValue read(const Row& row) const {
    if (!row) return constant;
    switch (row.dtype) {
      case DType::kFloat32: return {.real = *row.as<float>()};
      case DType::kFloat16: return {.real = decode_f16(*row.as<std::uint16_t>())};
      case DType::kBFloat16: return {.real = decode_bf16(*row.as<std::uint16_t>())};
      default: return {.integer = row.index_at(0)};
    }
  }
};

/// The indices of one token to draw.
struct Request {
  std::int64_t number;  ///< The request's position in the grid.
  RowIndex own_row;     ///< Indexes the seed, the offset and the results.
  RowIndex source;      ///< Indexes the logits and the filter options.
  bool has_source;      ///< False if the index of the source row is out of range.
};

/// The addresses of a request's results. `logprob` and `valid` may be null.
struct SampleOutputs {
  SPOTWELD_INLINE void write_token(const Token& token, float row_max, std::uint64_t raw_mass,
                                   const FixedPointScale& scale) const {
    write(token.column, true);
    if (logprob) *logprob = log_probability(token.value, row_max, raw_mass, scale);
  }

  SPOTWELD_INLINE void write_invalid() const {
    write(0, false);
    if (logprob) *logprob = from_bits(kNanBits);
  }

  SPOTWELD_INLINE void write(std::uint32_t column, bool is_valid) const {
    id_is_int64 ? void(*static_cast<std::int64_t*>(id) = column)
                : void(*static_cast<std::uint32_t*>(id) = column);
    if (valid) *valid = is_valid;
  }

  void* id;
  bool id_is_int64;
  float* logprob;
  bool* valid;
};

struct SamplingParams {
  RowGrid grid = {};
  Rows logits;
  Rows sources;  ///< If present, each request's source row, out of `source_rows`.
  FixedPointScale scale;
  /// If true, a request's Philox subsequence is `first_row` plus its position in the grid. It is
  /// false when each request has its own seed. The subsequence is then 0, so that a token does not
  /// depend on where its row is in the batch.
  bool subsequence_per_row = true;
  std::int64_t first_row = 0;

  // FlashInfer's variants.
  std::int64_t source_rows = 0;
  bool probabilities = false;
  bool joint = false;  ///< Top-p is a fraction of the whole row.

  Option options[Option::kCount];
  Rows ids, logprob, valid;
  FaultSink faults;

  template <class Int>
  SPOTWELD_INLINE Request request(Int number) const {
    const RowIndexOf<Int> place = grid.locate(number);
    const RowIndex own_row{place.along[0], place.along[1], place.along[2]};
    if (!sources) return {number, own_row, own_row, true};
    const std::int64_t source = sources[own_row].index_at(0);
    const bool exists = source >= 0 && source < source_rows;
    return {number, own_row, {exists ? source : 0, 0, 0}, exists};
  }

  SPOTWELD_INLINE Row row_of(int option, const Request& request) const {
    RowIndex index = request.own_row;
    if (option < Option::kSeed) index = request.source;
    return options[option].rows[index];
  }

  SPOTWELD_INLINE static bool in_unit_interval(float value) { return value >= 0 && value <= 1; }

  /// Resolves a request's options. `values` is indexed by Option::Name.
  SPOTWELD_INLINE RowOptions resolve(const Request& request, const OptionValue* values) const {
    constexpr float kMaxTemperature = 1e37F;  // Its reciprocal is still a normal float.
    const float t = values[Option::kTemperature].real;
    const std::int64_t k = values[Option::kTopK].integer;
    const float p = values[Option::kTopP].real;
    const float min_p = values[Option::kMinP].real;
    const bool greedy = t < kGreedyBelow;
    const float temperature = greedy ? 1 : at_most(t, kMaxTemperature);
    const bool argmax_only = greedy || p == 0;
    return {.top_k = static_cast<std::uint32_t>(argmax_only               ? 1
                                                : k > 0 && k < grid.width ? k
                                                                          : 0),
            .top_p = argmax_only ? 1 : p,
            .min_p = min_p,
            .temperature = temperature,
            .exp2_scale = kLog2E / temperature,
            .valid = request.has_source && t >= 0 && in_unit_interval(p) && in_unit_interval(min_p),
            .greedy = greedy};
  }

  SPOTWELD_INLINE RandomStream stream(const Request& request, const OptionValue* values) const {
    return {static_cast<std::uint64_t>(values[Option::kSeed].integer),
            static_cast<std::uint64_t>(values[Option::kOffset].integer),
            static_cast<std::uint32_t>(subsequence_per_row ? first_row + request.number : 0)};
  }

  SPOTWELD_INLINE float lowest() const { return TokenWeights::lowest(probabilities); }

  /// False if an option is invalid, the row contains NaN, or no token in it can be drawn.
  SPOTWELD_INLINE bool can_draw(const RowOptions& resolved, float row_max) const {
    return resolved.valid && row_max >= lowest();
  }

  SPOTWELD_INLINE Fault::Kind why_undrawable(const OptionValue* values, float row_max) const {
    const Fault::Kind no_token = probabilities ? Fault::kNoProbability : Fault::kNoLogit;
    const Fault::Kind nan = probabilities ? Fault::kNanProbabilities : Fault::kNanLogits;
    return !(values[Option::kTemperature].real >= 0)       ? Fault::kTemperature
           : !in_unit_interval(values[Option::kTopP].real) ? Fault::kTopP
           : !in_unit_interval(values[Option::kMinP].real) ? Fault::kMinP
           : is_nan(row_max)                               ? nan
                                                           : no_token;
  }

  /// Reports the fault of a request that cannot be drawn. A caller that takes `valid` sees a bad
  /// row there instead, and gets no fault for it.
  SPOTWELD_INLINE void report(const Request& request, const OptionValue* values,
                              float row_max) const {
    if (!request.has_source) {
      const std::int64_t source = sources[request.own_row].index_at(0);
      return faults.report(Fault::of_index(Fault::kSourceRow, source, source_rows));
    }
    if (valid) return;
    const Fault::Kind kind = why_undrawable(values, row_max);
    faults.report(
        {.kind = kind, .value = sources ? request.source.along[0] : first_row + request.number});
  }

  SPOTWELD_INLINE bool needs_raw_mass() const { return logprob || joint; }

  /// The mass of the whole row at temperature 1, or 0 if nothing needs it.
  template <class Tokens>
  SPOTWELD_INLINE std::uint64_t raw_mass(Tokens& row, float row_max) const {
    return needs_raw_mass() ? row.sum_mass(TokenWeights(probabilities, row_max), lowest()) : 0;
  }

  SPOTWELD_INLINE SampleOutputs outputs_of(const Request& request) const {
    return {ids[request.own_row].data, ids.first.dtype == DType::kInt64,
            logprob ? logprob[request.own_row].as<float>() : nullptr,
            valid ? valid[request.own_row].as<bool>() : nullptr};
  }
};

template <simd::Isa>
void sample_cpu(const SamplingParams& p);

void sample_cuda(const SamplingParams& p, const gpu::Queue& queue);

}  // namespace spotweld
