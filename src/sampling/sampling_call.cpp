// Validates a call of the sampler, fills in its parameters and runs a back end.
#include "sampling/sampling_call.hpp"

#include <span>
#include <string>
#include <type_traits>

#include "core/check.hpp"
#include "core/indices.hpp"
#include "core/views.hpp"

namespace spotweld {
namespace {

Dims leading(const Dims& shape) { return Dims(std::span(shape.begin(), shape.end() - 1)); }

Dims with_last(Dims shape, std::int64_t size) {
  shape.push_back(size);
  return shape;
}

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

/// Validates a penalty. If the tokens that it applies to, which `tokens` names, are not given, it
/// must be `neutral`.
void check_penalty(Check& check, std::string_view name, const PerRow<double>& option,
                   const Dims& rows, double neutral, bool has_tokens, std::string_view tokens) {
  check_option(check, name, option, rows);
  const auto* number = std::get_if<double>(&option);
  if (number && *number == neutral) return;
  if (number) check.finite(name, static_cast<float>(*number));
  if (has_tokens) return;
  check.fail(name, to_string(neutral) + " without " + std::string(tokens),
             number ? to_string(*number) : "a tensor");
}

void check_adjustments(Check& check, const LogitAdjustments& given, const Dims& shape,
                       const Dims& rows) {
  const std::int64_t vocabulary = shape[-1], words = ceil_div(vocabulary, kTokensPerMaskWord);
  const auto operand = [&](std::string_view name, const std::optional<TensorView>& tensor,
                           std::int64_t width, bool may_vary_by_position) {
    const Argument argument = check.input(name, tensor);
    if (!tensor) return argument;
    if (tensor->rank() == 0 || tensor->shape[-1] != width) {
      argument.fail("shape", "[..., " + to_string(width) + "]", to_string(tensor->shape));
    }
    const bool varies = may_vary_by_position && tensor->rank() == shape.rank();
    return argument.broadcasts_to(with_last(varies ? leading(shape) : rows, width));
  };
  operand("logit_bias", given.logit_bias, vocabulary, true).floating();
  operand("token_mask", given.token_mask, words, true).dtype({DType::kInt32});
  operand("token_counts", given.token_counts, vocabulary, false).dtype({DType::kInt32});
  operand("prompt_mask", given.prompt_mask, words, false).dtype({DType::kInt32});

  const bool has_counts = given.token_counts.has_value();
  if (const auto* penalty = std::get_if<double>(&given.repetition_penalty)) {
    check.finite_and_above("repetition_penalty", static_cast<float>(*penalty), 0);
  }
  check_penalty(check, "repetition_penalty", given.repetition_penalty, rows, 1,
                has_counts || given.prompt_mask, "token_counts or prompt_mask");
  check_penalty(check, "presence_penalty", given.presence_penalty, rows, 0, has_counts,
                "token_counts");
  check_penalty(check, "frequency_penalty", given.frequency_penalty, rows, 0, has_counts,
                "token_counts");
}

/// Validates the input, and returns the shape of an option that has a value for each row. In a
/// verification, that is a value for each sequence.
Dims check_input(Check& check, const SamplingInput& input, SamplingTask task) {
  const auto& [names, logits, adjustments, options, variant] = input;
  const Argument argument = check.input(names.logits, logits).activation();
  if (task == SamplingTask::kVerify) {
    argument.rank(3, "[batch, drafts + 1, vocabulary]");
    if (logits.shape[1] < 1 || logits.shape[1] > kMaxDrafts + 1) {
      argument.fail("rows for each sequence", "from 1 to " + to_string(kMaxDrafts + 1),
                    to_string(logits.shape[1]));
    }
  } else if (variant && task == SamplingTask::kDraw && logits.rank() != 2) {
    argument.fail("rank", "2", to_string(logits.rank()));
  }
  if (logits.shape[-1] < 1 || logits.shape[-1] > kMaxVocabulary) {
    argument.fail("width", "from 1 to " + to_string(kMaxVocabulary), to_string(logits.shape[-1]));
  }
  const Dims rows = task == SamplingTask::kVerify ? Dims{logits.shape[0]} : leading(logits.shape);
  check_option(check, "temperature", options.temperature, rows);
  if (const auto* t = std::get_if<double>(&options.temperature); t && !(*t >= 0)) {
    check.fail("temperature", "at least 0", to_string(*t));
  }
  check_option(check, names.top_k, options.top_k, rows);
  check_fraction(check, names.top_p, options.top_p, rows);
  check_fraction(check, "min_p", options.min_p, rows);
  check_adjustments(check, adjustments, logits.shape, rows);
  return rows;
}

void check_key(Check& check, const RandomKey& key, const Dims& rows) {
  check_option(check, "seed", key.seed, rows);
  check_option(check, "offset", key.offset, rows);
}

/// Registers an integer output. It is int64, or in a FlashInfer variant perhaps int32.
template <class View>
void check_integers(Check& check, const SamplingInput& input, std::string_view name,
                    const View& out, const Dims& shape) {
  check.output(name, out)
      .dtype({DType::kInt64, input.variant ? DType::kInt32 : DType::kInt64})
      .shape(shape);
}

/// A CUDA graph keeps the constants that it was captured with. With a constant seed and offset,
/// every replay would draw the same token.
[[maybe_unused]] bool would_repeat_in_a_graph(const SamplingParams& p) {
  const Option& temperature = p.options[Option::kTemperature];
  const bool is_greedy = !temperature.rows && temperature.constant.real < kGreedyBelow;
  return !is_greedy && !p.options[Option::kSeed].rows && !p.options[Option::kOffset].rows;
}

/// Gathers the parameters of a valid call, and runs it.
class SamplingLaunch {
 public:
  AdjustedParams params;

  /// `requests` is the shape of the grid, which only FlashInfer's `indices` set apart from the
  /// leading dimensions of the logits.
  SamplingLaunch(const SamplingInput& input, SamplingTask task, const Dims& requests)
      : space_(with_last(requests, input.logits.shape[-1])), device_(input.logits.device) {
    const auto& [names, logits, adjustments, options, variant] = input;
    params.task = task;
    params.scale = FixedPointScale(logits.shape[-1]);
    if (params.verifies()) space_.keep_matrix_rows();
    if (variant) {
      params.probabilities = variant->probabilities;
      params.joint = variant->joint;
      if (variant->indices) bind(params.sources, as_rows(*variant->indices));
      params.source_rows = logits.shape[0];
    }
    bind(params.logits, logits, true);
    set(params.options[Option::kTemperature], options.temperature, true);
    set(params.options[Option::kTopK], options.top_k, true);
    set(params.options[Option::kTopP], options.top_p, true);
    set(params.options[Option::kMinP], options.min_p, true);
    bind(params.logit_bias, adjustments.logit_bias);
    bind(params.token_mask, adjustments.token_mask);
    bind(params.token_counts, adjustments.token_counts);
    bind(params.prompt_mask, adjustments.prompt_mask);
    set(penalty(kRepetitionPenalty), adjustments.repetition_penalty);
    set(penalty(kFrequencyPenalty), adjustments.frequency_penalty);
    set(penalty(kPresencePenalty), adjustments.presence_penalty);
  }

  void set_key(const RandomKey& key) {
    const auto* seeds = std::get_if<TensorView>(&key.seed);
    params.subsequence_per_row = !seeds || seeds->rank() == 0;
    set(params.options[Option::kSeed], key.seed);
    set(params.options[Option::kOffset], key.offset);
  }

  /// With `indices`, the operands of the source rows do not follow the grid of requests, so they
  /// are bound outside the RowSpace. In a verification, a matrix has a row for each sequence.
  void bind(Rows& slot, const TensorView& rows, bool by_source_row = false) {
    if (by_source_row && params.sources) {
      slot = unmerged_rows(rows);
    } else if (params.verifies() && rows.rank() == 2) {
      space_.bind(slot, moved_last(as_rows(rows), 1));
    } else {
      space_.bind(slot, rows);
    }
  }

  void bind(Rows& slot, const std::optional<TensorView>& rows) {
    if (rows) bind(slot, *rows);
  }

  void run(const Check& check, Stream stream) {
    space_.for_each_grid(params.grid, [&] {
      device_.is_cpu() ? run_on_cpu(check) : run_on_gpu(check, stream);
      params.first_row += params.grid.rows;
    });
  }

 private:
  Option& penalty(PenaltyName name) { return params.penalties[name - kRepetitionPenalty]; }

  template <class Value>
  void set(Option& option, const PerRow<Value>& given, bool by_source_row = false) {
    if (const auto* tensor = std::get_if<TensorView>(&given)) {
      bind(option.rows, as_rows(*tensor), by_source_row);
    } else if constexpr (std::is_integral_v<Value>) {
      option.constant = {.integer = std::get<Value>(given)};
    } else {
      option.constant = {.real = static_cast<float>(std::get<Value>(given))};
    }
  }

  /// A draw from the logits as they are has its own, faster kernels.
  bool is_plain_draw() const {
    return params.task == SamplingTask::kDraw && params.top_count == 0 && !params.logit_bias &&
           !params.token_mask && !params.token_counts && !params.prompt_mask;
  }

  void run_on_cpu(const Check& check) {
    Fault fault;
    params.faults = {check, &fault};
    simd::dispatch([&]<simd::Isa kIsa> {
      is_plain_draw() ? sample_cpu<kIsa>(params) : sample_adjusted_cpu<kIsa>(params);
    });
    params.faults = {};
    raise_fault(check, fault);
  }

  void run_on_gpu(const Check& check, Stream stream) {
    const gpu::Queue queue(device_, stream);
    if constexpr (gpu::kBuilt) {
      if (params.draws() && would_repeat_in_a_graph(params) && queue.is_capturing()) {
        check.fail("offset", "a tensor in a CUDA graph, or every replay would repeat the draw",
                   "a number");
      }
      params.faults = {check, queue.fault_record()};
      is_plain_draw() ? sample_cuda(params, queue) : sample_adjusted_cuda(params, queue);
    }
  }

  RowSpace space_;
  Device device_;
};

}  // namespace

void sample(const SamplingInput& input, const RandomKey& key, const DrawResults& out,
            Stream stream) {
  Check check(input.names.op);
  const Dims rows = check_input(check, input, SamplingTask::kDraw);
  const FlashInferVariant* variant = input.variant;
  const TensorView* indices = variant && variant->indices ? &*variant->indices : nullptr;
  if (indices) {
    const Argument argument = check.input("indices", *indices);
    argument.dtype({DType::kInt32, DType::kInt64});
    if (indices->rank() != 1) argument.fail("rank", "1", to_string(indices->rank()));
    if (rows[0] == 0 && indices->numel() != 0) {
      Argument(check.op(), input.names.logits, &input.logits).fail("rows", "at least 1", "0");
    }
  }
  const Dims results = indices ? indices->shape : rows;
  check_key(check, key, results);
  check_integers(check, input, input.names.ids, out.ids, results);
  check.output("out.logprob", out.logprob).dtype({DType::kFloat32}).shape(results);
  check.output("out.valid", out.valid).dtype({DType::kBool}).shape(results);
  if (out.top) {
    const std::int64_t count = out.top->ids.rank() == 0 ? 0 : out.top->ids.shape[-1];
    if (count > kMaxTopLogprobs) {
      check.fail("top_logprobs", "at most " + to_string(kMaxTopLogprobs), to_string(count));
    }
    const Dims shape = with_last(results, count);
    check_integers(check, input, "out.top_ids", out.top->ids, shape);
    check.output("out.top_logprobs", out.top->logprobs).dtype({DType::kFloat32}).shape(shape);
  }
  if (indices) check_indices(check, Fault::kSourceRow, *indices, rows[0]);

  SamplingLaunch launch(input, SamplingTask::kDraw, results);
  AdjustedParams& p = launch.params;
  launch.set_key(key);
  launch.bind(p.ids, as_rows(out.ids));
  if (out.logprob) launch.bind(p.logprob, as_rows(*out.logprob));
  if (out.valid) launch.bind(p.valid, as_rows(*out.valid));
  if (out.top) {
    p.top_count = static_cast<int>(out.top->ids.shape[-1]);
    launch.bind(p.top_ids, out.top->ids);
    launch.bind(p.top_logprobs, out.top->logprobs);
  }
  launch.run(check, stream);
}

void process(const SamplingInput& input, SamplingTask task, const TensorView& out, Stream stream) {
  Check check(input.names.op);
  const Dims rows = check_input(check, input, task);
  check.output("out", out).floating().shape(input.logits.shape);

  SamplingLaunch launch(input, task, rows);
  launch.bind(launch.params.processed, out);
  launch.run(check, stream);
}

void verify_draft(const SamplingInput& input, const Draft& draft, const RandomKey& key,
                  const VerifiedDraft& out, const std::optional<TensorView>& acceptable,
                  Stream stream) {
  Check check(input.names.op);
  const Dims sequences = check_input(check, input, SamplingTask::kVerify);
  const Dims rows = leading(input.logits.shape);
  const Dims drafts{rows[0], rows[1] - 1};
  check.input(input.names.draft_ids, draft.ids).dtype({DType::kInt32, DType::kInt64}).shape(drafts);
  check.input("draft_probs", draft.probs)
      .floating()
      .shape(with_last(drafts, input.logits.shape[-1]));
  check_key(check, key, sequences);
  check_integers(check, input, "out.ids", out.ids, rows);
  check_integers(check, input, "out.accepted", out.accepted, sequences);
  check_integers(check, input, "out.acceptable", acceptable, sequences);

  SamplingLaunch launch(input, SamplingTask::kVerify, rows);
  AdjustedParams& p = launch.params;
  launch.set_key(key);
  launch.bind(p.draft_ids, draft.ids);
  launch.bind(p.draft_probs, draft.probs);
  launch.bind(p.ids, as_rows(out.ids));
  launch.bind(p.accepted, as_rows(out.accepted));
  if (acceptable) launch.bind(p.acceptable, as_rows(*acceptable));
  launch.run(check, stream);
}

}  // namespace spotweld
