// Calls that between them take every route through the general sampler, on either back end.
#pragma once

#include <random>
#include <vector>

#include "core/views.hpp"
#include "support/support.hpp"

namespace spotweld::testing {

/// `Tensor` is HostTensor or DeviceTensor, and `place` makes one from a HostTensor.
template <class Tensor>
class AdjustedProblem {
 public:
  static constexpr std::int64_t kRows = 4, kDrafts = 2, kTop = 3;

  /// How many of the results, from the first, involve no exponential. All back ends agree on them.
  static constexpr int kExactResults = 3;

  template <class Place>
  AdjustedProblem(DType dtype, std::int64_t width, unsigned seed, Place place) {
    std::mt19937 engine(seed);
    const auto add = [&](DType type, const Dims& shape, auto make) {
      std::vector<decltype(make())> values(HostTensor(type, shape).view().numel());
      for (auto& value : values) value = make();
      inputs.push_back(place(HostTensor::of(type, shape, values)));
    };
    const auto bits = [&] { return static_cast<std::uint32_t>(engine()); };
    const Dims mask{kRows, ceil_div(width, 32)};
    inputs.push_back(place(HostTensor::random(dtype, {kRows, kDrafts + 1, width}, seed)));
    add(DType::kInt32, mask, [&] { return bits() | 1; });
    inputs.push_back(place(HostTensor::random(dtype, {kRows, width}, seed + 1)));
    add(DType::kInt32, {kRows, width}, [&] { return bits() % 8 / 3; });
    add(DType::kInt32, mask, bits);
    add(kF32, {kRows}, [&] { return 1.1F + static_cast<float>(seed); });
    add(DType::kInt64, {kRows}, [&] { return std::int64_t{bits()}; });
    // Its probabilities are so low that a draft is accepted unless the target drops it.
    add(kF32, {kRows, kDrafts, width}, [] { return 1e-12F; });
    inputs.push_back(place(HostTensor::of<int>(
        DType::kInt32, {kRows, kDrafts}, {0, 0, 0, -1, 0, static_cast<int>(width) - 1, -1, 0})));
    inputs.push_back(place(HostTensor::of<float>(kF32, {kRows}, {0, 1, 2, 0.7F})));
    inputs.push_back(place(HostTensor::of<int>(DType::kInt32, {kRows}, {0, 20, 0, 5000})));
    inputs.push_back(place(HostTensor::of<float>(kF32, {kRows}, {1, 0.9F, 1, 0.5F})));

    const Dims tokens{kRows, kDrafts + 1};
    for (const HostTensor& output :
         {HostTensor(dtype, {kRows, width}), HostTensor(DType::kInt64, {kRows, kTop}),
          HostTensor(DType::kBool, {kRows}), HostTensor(DType::kInt64, {kRows}),
          HostTensor(kF32, {kRows}), HostTensor(kF32, {kRows, kTop}),
          HostTensor(kF32, {kRows, width}), HostTensor(DType::kInt64, tokens),
          HostTensor(DType::kInt64, {kRows})}) {
      outputs.push_back(place(output));
    }
  }

  enum Result : std::uint8_t {
    kLogits,
    kTopIds,
    kValid,
    kIds,
    kLogprob,
    kTopLogprobs,
    kProbs,
    kVerified,
    kAccepted
  };

  void draw() const {
    sample_with_info(first_rows(), adjustments(), options(), key(),
                     {out(kIds), out(kLogprob), out(kValid)},
                     TopLogprobs{out(kTopIds), out(kTopLogprobs)});
  }

  void process() const {
    process_logits(first_rows(), adjustments(), {in(9), in(10)}, out(kLogits));
    sampling_distribution(first_rows(), adjustments(), options(), out(kProbs));
  }

  void verify() const {
    verify_draft(in(0), {in(8), in(7)}, adjustments(), options(), key(),
                 {out(kVerified), out(kAccepted)});
  }

  std::vector<Bytes> results() const {
    std::vector<Bytes> all;
    all.reserve(outputs.size());
    for (const Tensor& output : outputs) all.push_back(output.bytes());
    return all;
  }

  std::vector<Bytes> run() const {
    draw(), process(), verify();
    return results();
  }

  std::vector<Tensor> inputs, outputs;

 private:
  TensorView in(int index) const { return inputs[index].view(); }
  TensorView out(Result result) const { return outputs[result].view(); }

  TensorView first_rows() const { return with_joined_rows(sliced(in(0), 1, 0, 1)); }
  LogitAdjustments adjustments() const { return {in(1), in(2), in(3), in(4), in(5), 0.1, 0.2}; }
  SamplingOptions options() const { return {in(9), in(10), in(11), 1e-6}; }
  RandomKey key() const { return {in(6)}; }
};

inline AdjustedProblem<HostTensor> adjusted_on_cpu(DType dtype, std::int64_t width) {
  return {dtype, width, 0, [](const HostTensor& tensor) { return tensor; }};
}

}  // namespace spotweld::testing
