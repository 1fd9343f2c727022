// The sampler on the CPU, with one thread per row. It follows the algorithm in sampling_cluster.cu.
//
// The first pass finds the maxima of 256 groups, where column c is in group c % 256. For a small k,
// the k-th largest of those maxima is a lower bound that few tokens reach, and the remaining work
// is done on a list of these candidates. Otherwise it is done on the row, in passes that skip every
// chunk that lies below the threshold.
#include "sampling/row_tokens_cpu.hpp"
#include "sampling/sampling_params.hpp"
#include "simd/parallel.hpp"

namespace spotweld {
namespace {

using namespace simd;

constexpr int kMaxCandidates = 1024;

template <class T>
void sample_row(const SamplingParams& p, const Request& request) {
  OptionValue options[Option::kCount];
  for (int name = 0; name < Option::kCount; ++name) {
    options[name] = p.options[name].read(p.row_of(name, request));
  }
  const RowOptions resolved = p.resolve(request, options);
  RowTokens row(StoredValues<T>{p.logits[request.source]}, p.grid.width, p.scale);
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
      auto candidates = tokens_of(values, count, p.scale);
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
