// The entry points of the sampler. They validate their arguments, fill in SamplingParams and run a
// back end.
#include "spotweld/sampling.hpp"

#include <span>
#include <string>
#include <type_traits>

#include "core/check.hpp"
#include "core/indices.hpp"
#include "core/views.hpp"
#include "sampling/sampling_call.hpp"
#include "sampling/sampling_params.hpp"

namespace spotweld {
namespace {

Dims leading(const Dims& shape) { return Dims(std::span(shape.begin(), shape.end() - 1)); }

/// Validates an option that is given as a tensor. It must be a scalar or have the shape `rows`.
template <class Value>
void check_option(Check& check, std::string_view name, const PerRow<Value>& option,
                  const Dims& rows) {
  const auto* tensor = std::get_if<TensorView>(&option);
  if (tensor == nullptr) return;
  const Argument argument = check.input(name, *tensor);
  if (tensor->rank() != 0) argument.shape(rows);
  std::is_integral_v<Value> ? argument.dtype({DType::kInt32, DType::kInt64}) : argument.floating();
}

/// Validates an option that must lie from 0 to 1. Values inside a tensor are checked by the kernel.
void check_fraction(Check& check, std::string_view name, const PerRow<double>& option,
                    const Dims& rows) {
  check_option(check, name, option, rows);
  const auto* fraction = std::get_if<double>(&option);
  if (fraction && !(*fraction >= 0 && *fraction <= 1)) {
    check.fail(name, "from 0 to 1", to_string(*fraction));
  }
}

/// Validates a call, and returns the shape of its results.
Dims validate(Check& check, const SamplingCall& call) {
  const auto& [names, logits, options, key, ids, logprob, valid, variant] = call;
  const Argument input = check.input(names.logits, logits).activation();
  if (variant && logits.rank() != 2) input.fail("rank", "2", to_string(logits.rank()));
  if (logits.shape[-1] < 1 || logits.shape[-1] > kMaxVocabulary) {
    input.fail("width", "from 1 to " + to_string(kMaxVocabulary), to_string(logits.shape[-1]));
  }
  const Dims rows = leading(logits.shape);
  check_option(check, "temperature", options.temperature, rows);
  if (const auto* t = std::get_if<double>(&options.temperature); t && !(*t >= 0)) {
    check.fail("temperature", "at least 0", to_string(*t));
  }
  check_option(check, names.top_k, options.top_k, rows);
  check_fraction(check, names.top_p, options.top_p, rows);
  check_fraction(check, "min_p", options.min_p, rows);

  const TensorView* indices = variant && variant->indices ? &*variant->indices : nullptr;
  if (indices) {
    const Argument argument = check.input("indices", *indices);
    argument.dtype({DType::kInt32, DType::kInt64});
    if (indices->rank() != 1) argument.fail("rank", "1", to_string(indices->rank()));
    if (rows[0] == 0 && indices->numel() != 0) input.fail("rows", "at least 1", "0");
  }
  const Dims results = indices ? indices->shape : rows;
  check_option(check, "seed", key.seed, results);
  check_option(check, "offset", key.offset, results);
  check.output(names.ids, ids)
      .dtype({DType::kInt64, variant ? DType::kInt32 : DType::kInt64})
      .shape(results);
  check.output("out.logprob", logprob).dtype({DType::kFloat32}).shape(results);
  check.output("out.valid", valid).dtype({DType::kBool}).shape(results);
  if (indices) check_indices(check, Fault::kSourceRow, *indices, rows[0]);
  return results;
}

/// A CUDA graph keeps the constants that it was captured with. With a constant seed and offset,
/// every replay would draw the same token.
[[maybe_unused]] bool would_repeat_in_a_graph(const SamplingParams& p) {
  const Option& temperature = p.options[Option::kTemperature];
  const bool is_greedy = !temperature.rows && temperature.constant.real < kGreedyBelow;
  return !is_greedy && !p.options[Option::kSeed].rows && !p.options[Option::kOffset].rows;
}

void run(const Check& check, SamplingParams& p, Device device, Stream stream) {
  if (device.is_cpu()) {
    Fault fault;
    p.faults = {check, &fault};
    simd::dispatch([&]<simd::Isa kIsa> { sample_cpu<kIsa>(p); });
    p.faults = {};
    return raise_fault(check, fault);
  }
  const gpu::Queue queue(device, stream);
  if constexpr (gpu::kBuilt) {
    if (would_repeat_in_a_graph(p) && queue.is_capturing()) {
      check.fail("offset", "a tensor in a CUDA graph, or every replay would repeat the draw",
                 "a number");
    }
    p.faults = {check, queue.fault_record()};
    sample_cuda(p, queue);
  }
}

}  // namespace

void sample(const SamplingCall& call, Stream stream) {
  const auto& [names, logits, options, key, ids, logprob, valid, variant] = call;
  Check check(names.op);
  Dims shape = validate(check, call);
  shape.push_back(logits.shape[-1]);

  SamplingParams p;
  RowSpace space(shape);
  const auto* seeds = std::get_if<TensorView>(&key.seed);
  p.subsequence_per_row = !seeds || seeds->rank() == 0;
  p.scale = FixedPointScale(logits.shape[-1]);
  if (variant) {
    p.probabilities = variant->probabilities;
    p.joint = variant->joint;
    if (variant->indices) space.bind(p.sources, as_rows(*variant->indices));
    p.source_rows = logits.shape[0];
  }

  // With `indices`, the operands of the source rows do not follow the grid of requests, so they are
  // bound outside the RowSpace.
  const auto bind = [&](Rows& slot, const TensorView& rows, bool by_source_row) {
    by_source_row&& p.sources ? void(slot = unmerged_rows(rows)) : space.bind(slot, rows);
  };
  const auto set = [&]<class Value>(Option::Name name, const PerRow<Value>& option) {
    if (const auto* tensor = std::get_if<TensorView>(&option)) {
      bind(p.options[name].rows, as_rows(*tensor), name < Option::kSeed);
    } else if constexpr (std::is_integral_v<Value>) {
      p.options[name].constant = {.integer = std::get<Value>(option)};
    } else {
      p.options[name].constant = {.real = static_cast<float>(std::get<Value>(option))};
    }
  };
  bind(p.logits, logits, true);
  set(Option::kTemperature, options.temperature);
  set(Option::kTopK, options.top_k);
  set(Option::kTopP, options.top_p);
  set(Option::kMinP, options.min_p);
  set(Option::kSeed, key.seed);
  set(Option::kOffset, key.offset);
  space.bind(p.ids, as_rows(ids));
  if (logprob) space.bind(p.logprob, as_rows(*logprob));
  if (valid) space.bind(p.valid, as_rows(*valid));

  const Device device = logits.device;
  space.for_each_grid(p.grid, [&] {
    run(check, p, device, stream);
    p.first_row += p.grid.rows;
  });
}

void sample(const TensorView& logits, const SamplingOptions& options, const RandomKey& key,
            const TensorView& out, Stream stream) {
  sample({{.op = "sample"}, logits, options, key, out}, stream);
}

void sample_with_info(const TensorView& logits, const SamplingOptions& options,
                      const RandomKey& key, const SampleInfo& out, Stream stream) {
  const SamplingNames names{.op = "sample_with_info", .ids = "out.ids"};
  sample({names, logits, options, key, out.ids, out.logprob, out.valid}, stream);
}

void top_k_sampling(const TensorView& logits, const PerRow<std::int64_t>& k,
                    const PerRow<double>& temperature, const RandomKey& key, const TensorView& out,
                    Stream stream) {
  const SamplingOptions options{.temperature = temperature, .top_k = k};
  sample({{.op = "top_k_sampling", .top_k = "k"}, logits, options, key, out}, stream);
}

void top_p_sampling(const TensorView& logits, const PerRow<double>& p,
                    const PerRow<double>& temperature, const RandomKey& key, const TensorView& out,
                    Stream stream) {
  const SamplingOptions options{.temperature = temperature, .top_p = p};
  sample({{.op = "top_p_sampling", .top_p = "p"}, logits, options, key, out}, stream);
}

}  // namespace spotweld
