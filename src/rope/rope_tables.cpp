// The entry point of precompute_rope_embeddings. It translates each RoPE scaling into Frequencies,
// and has the CPU back end.
#include "rope/rope_tables.hpp"

#include <algorithm>
#include <cmath>

#include "core/check.hpp"
#include "simd/threads.hpp"
#include "spotweld/rope.hpp"

namespace spotweld {
namespace {

/// A visitor that validates a RopeScaling and applies it to `frequencies`.
struct ApplyScaling {
  const Check& check;
  Frequencies& frequencies;
  std::int64_t pairs;

  void set_factor(double factor) const {
    check.finite_and_above("scaling factor", factor, 0);
    frequencies.inverse_factor = 1 / factor;
  }

  void operator()(const LinearScaling& s) const {
    set_factor(s.factor);
    frequencies.set_ramp(-1, 0);  ///< Every pair is past the end of this ramp.
  }

  void operator()(const Llama3Scaling& s) const {
    set_factor(s.factor);
    check.finite_and_above("scaling original context", s.original_context, 0);
    check.finite_and_above("scaling low_freq_factor", s.low_freq_factor, 0);
    const double span = s.high_freq_factor - s.low_freq_factor;
    check.finite_and_not_negative("scaling high_freq_factor - low_freq_factor", span);
    frequencies.context = s.original_context;
    frequencies.ramp_start = s.high_freq_factor;
    frequencies.ramp_slope = -1 / std::max(span, 1e-12);  // Llama 4's ramp is a step.
  }

  void operator()(const YarnScaling& s) const {
    set_factor(s.factor);
    check.finite_and_above("scaling original context", s.original_context, 0);
    check.finite_and_above("scaling beta_slow", s.beta_slow, 0);
    check.finite_and_above("scaling beta_fast", s.beta_fast, 0);
    frequencies.amplitude = s.attention_factor.value_or(1 + std::max(std::log(s.factor), 0.0) / 10);
    check.finite("scaling attention_factor", frequencies.amplitude);

    // The fractional index of the pair that makes this many revolutions in the original context.
    const auto pair_index_for = [&](double revolutions) {
      const double ratio = s.original_context * Frequencies::kInverseTwoPi / revolutions;
      return static_cast<double>(pairs) * std::log2(ratio) / frequencies.log2_base;
    };
    const double start = pair_index_for(s.beta_fast);
    const double end = pair_index_for(s.beta_slow);
    frequencies.set_ramp(
        std::max(s.truncate ? std::floor(start) : start, 0.0),
        std::min(s.truncate ? std::ceil(end) : end, static_cast<double>(2 * pairs - 1)));
  }
};

void rope_tables_cpu(const TableParams& p) {
  constexpr std::int64_t kCostOfPair = 32;  // An exponential, a sine and a cosine in FP64.
  const std::int64_t cost = p.positions * p.pairs * kCostOfPair;
  simd::for_each_range(p.positions, cost, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t position = begin; position < end; ++position) {
      for (std::int64_t pair = 0; pair < p.pairs; ++pair) p.write(position, pair);
    }
  });
}

}  // namespace

void precompute_rope_embeddings(double base, const RopeScaling& scaling, const TensorView& cos,
                                const TensorView& sin, Stream stream) {
  Check check("precompute_rope_embeddings");
  const Argument first = check.output("cos", cos).dtype({DType::kFloat32});
  if (cos.rank() != 2) first.fail("shape", "[seq_len, head_dim / 2]", to_string(cos.shape));
  check.output("sin", sin).like(cos);
  check.finite_and_above("base", base, 1);
  TableParams p{
      {std::log2(base)}, cos.shape[0], cos.shape[1], unmerged_rows(cos), unmerged_rows(sin)};
  std::visit(ApplyScaling{check, p.frequencies, p.pairs}, scaling);
  if (cos.numel() == 0) return;

  if (cos.device.is_cpu()) return rope_tables_cpu(p);
  const gpu::Queue queue(cos.device, stream);
  if constexpr (gpu::kBuilt) rope_tables_cuda(p, queue);
}

}  // namespace spotweld
