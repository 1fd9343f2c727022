// The sampler's parts, and its C++ API under ASan. The Python suite tests the distribution.
#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <vector>

#include "operators/adjusted_problem.hpp"
#include "sampling/draw.hpp"
#include "sampling/philox.hpp"
#include "support/support.hpp"

namespace spotweld::testing {
namespace {

TEST(Philox, GivesThePublishedVectors) {
  EXPECT_EQ((RandomStream{0, 0, 0}.bits(0)), 0xE169C58D'6627E8D5);
  EXPECT_EQ((RandomStream{~0ULL, ~0ULL, ~0U}.bits(~0U)), 0x41C83B0E'408F276D);
  EXPECT_EQ((RandomStream{0x299F31D0'A4093822, 0x85A308D3'243F6A88, 0x13198A2E}.bits(0x03707344)),
            0x94FDCCEB'D16CFE09);
}

TEST(Draw, TheExtremeRandomNumbersStayInsideTheMass) {
  for (const std::uint64_t mass : {1ULL, 1ULL << 50, ~0ULL}) {
    EXPECT_EQ(point_in(mass, 0), 0);
    EXPECT_EQ(point_in(mass, ~0ULL), mass - 1);
  }
}

TEST(RadixSelect, KeepsThoseWithFewerThanKAboveFromAnyGuess) {
  for (const DType dtype : kActivationDTypes) {
    const HostTensor row = HostTensor::random(dtype, {3000}, 1);
    std::vector<float> values = {kInfinity, 0.0F, -0.0F, 0.0F};
    for (int i = 0; i < 3000; ++i) values.push_back(static_cast<float>(row[i]));
    std::sort(values.begin(), values.end(), std::greater<>());
    const auto reach = [&](float floor) {
      return std::count_if(values.begin(), values.end(), [&](float x) { return x >= floor; });
    };
    const auto zero = static_cast<std::uint32_t>(reach(next_up(0)) + 1);
    for (const std::uint32_t k : {1U, 2U, 50U, 1000U, zero, 2999U, 3004U, 5000U}) {
      for (const float guess : {kLowestFinite, -0.0F, 2.0F, kInfinity}) {
        RadixSelect search(k, dtype, kLowestFinite, guess, kInfinity);
        search.finish([&](auto count) { std::for_each(values.begin(), values.end(), count); });
        EXPECT_EQ(reach(search.threshold()), reach(values[std::min(k, 3004U) - 1])) << k;
      }
    }
  }
}

std::vector<std::int64_t> ids_in(const HostTensor& tensor) {
  const auto* first = static_cast<const std::int64_t*>(tensor.view().data);
  return {first, first + tensor.view().numel()};
}

using Sampling = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, Sampling, EachIsa::all(), EachIsa::name);

TEST_P(Sampling, FiltersOnValuesWorkedOutByHand) {
  const HostTensor row = HostTensor::of<float>(
      DType::kFloat32, {4}, {std::log(0.1F), std::log(0.2F), std::log(0.3F), std::log(0.4F)});
  const TensorView logits{row.view().data, DType::kFloat32, Device::cpu(), {200, 4}, {0, 1}};
  const HostTensor ids(DType::kInt64, {200});
  const auto drawn = [&] {
    const std::vector<std::int64_t> all = ids_in(ids);
    return std::set<std::int64_t>(all.begin(), all.end());
  };
  sample(logits, {}, {.seed = 1}, ids.view());
  EXPECT_EQ(drawn(), (std::set<std::int64_t>{0, 1, 2, 3}));
  sample(logits, {.top_k = 2, .top_p = 0.5}, {}, ids.view());
  EXPECT_EQ(drawn(), (std::set<std::int64_t>{3}));
  top_k_sampling(logits, 3, 1.0, {}, ids.view());
  EXPECT_EQ(drawn(), (std::set<std::int64_t>{1, 2, 3}));
  top_p_sampling(logits, 0.5, 1.0, {}, ids.view());
  EXPECT_EQ(drawn(), (std::set<std::int64_t>{2, 3}));
  EXPECT_EQ(error_of([&] { sample(logits, {.min_p = 2.0}, {}, ids.view()); }),
            "sample: min_p must be from 0 to 1, got 2");
}

TEST_P(Sampling, EveryRouteStaysInsideItsBuffers) {
  const HostTensor ks = HostTensor::of<int>(DType::kInt32, {5}, {20, 0, 1, 50, 3000});
  const HostTensor ids(DType::kInt64, {5});
  const HostTensor logprob(DType::kFloat32, {5});
  const HostTensor valid(DType::kBool, {5});
  for (const DType dtype : kActivationDTypes) {
    for (const std::int64_t width : {1, 33, 1025, 40001}) {
      HostTensor logits = HostTensor::random(dtype, {5, width}, 1);
      for (std::int64_t column = 0; column < width; column += 2) logits.set(column, 30);
      for (std::int64_t row = 1; row < 5; ++row) logits.set(row * width + width - 1, 30);
      sample_with_info(logits.view(), {.top_k = ks.view(), .top_p = 0.9}, {},
                       {ids.view(), logprob.view(), valid.view()});
      EXPECT_EQ(ids_in(ids)[0] % 2, 0);
      EXPECT_NEAR(logprob[0], -std::log(ceil_div(width, 2)), 1e-5);
      for (int row = 1; row < 5; ++row) EXPECT_EQ(ids_in(ids)[row], width - 1);
      EXPECT_EQ(valid.bytes(), std::vector<std::uint8_t>(5, 1));
    }
  }
}

TEST_P(Sampling, EveryAdjustedRouteStaysInsideItsBuffers) {
  using Problem = AdjustedProblem<HostTensor>;
  for (const DType dtype : kActivationDTypes) {
    for (const std::int64_t width : {1, 33, 1025, 9001}) {
      const Problem problem = adjusted_on_cpu(dtype, width);
      EXPECT_EQ(problem.run()[Problem::kValid], Bytes(Problem::kRows, 1));
      const HostTensor& probs = problem.outputs[Problem::kProbs];
      const auto drawn = ids_in(problem.outputs[Problem::kIds]);
      const auto verified = ids_in(problem.outputs[Problem::kVerified]);
      for (std::int64_t row = 0; row < Problem::kRows; ++row) {
        double total = 0;
        for (std::int64_t column = 0; column < width; ++column)
          total += probs[row * width + column];
        EXPECT_NEAR(total, 1, 1e-6);
        EXPECT_GT(probs[row * width + drawn[row]], 0);
        EXPECT_GT(probs[row * width + verified[row * (Problem::kDrafts + 1)]], 0);
      }
    }
  }
}

}  // namespace
}  // namespace spotweld::testing
