// Attention on the CPU, with buffers of exact sizes for ASan. The Python tests check its accuracy.
#include "attention/attention_problem.hpp"

namespace spotweld::testing {
namespace {

using CpuAttention = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, CpuAttention, EachIsa::all(), EachIsa::name);

/// The outputs start as NaN, and the values are below 6.
void expect_means_of_the_values(const Tensors& result) {
  const HostTensor& out = result.at("out");
  for (std::int64_t i = 0, count = out.view().numel(); i < count; ++i) {
    ASSERT_LT(std::abs(out[i]), 6) << "element " << i;
  }
}

TEST_P(CpuAttention, EveryLayoutGivesTheSameBits) {
  for (const auto& [dtype, qk_dim, v_dim] :
       {std::tuple{kBf16, 64, 64}, {kF16, 7, 33}, {kF32, 1, 1}, {kF32, 512, 512}}) {
    for (const std::int64_t queries : {1, 3, 19}) {
      SCOPED_TRACE(::testing::Message() << queries << " queries of size " << qk_dim);
      const auto run = [&, dtype = dtype, qk_dim = qk_dim, v_dim = v_dim](KeyLayout layout) {
        const std::int64_t keys = qk_dim > 64 ? 15 : 135;
        return on_cpu(
            problem_of({"", layout, {queries, queries}, keys, dtype, 6, 2, qk_dim, v_dim}));
      };
      const Tensors batched = run(KeyLayout::kBatched);
      const Tensors expected{{"out", batched.at("out")}, {"lse", batched.at("lse")}};
      expect_means_of_the_values(batched);
      expect_same_bytes(run(KeyLayout::kPacked), expected);
      expect_same_bytes(run(KeyLayout::kPaged), expected);
      expect_means_of_the_values(run(KeyLayout::kPagedFp8));
    }
  }
}

TEST(AttentionScratch, TheQueryNeedsNoMemoryAndGrowsLinearly) {
  const auto bytes = [](std::int64_t tokens) {
    const auto x = TensorView::contiguous(nullptr, kBf16, Device::cuda(), {1, tokens, 8, 128});
    return attention_scratch_bytes(x, x, x, {}, AttentionPrecision::kFp8, {x});
  };
  EXPECT_LE(bytes(1 << 20), 16 * bytes(1 << 16));
  EXPECT_EQ(error_of([&] { bytes(std::int64_t{1} << 40); }).substr(0, 24),
            "attention: k shape must ");
}

}  // namespace
}  // namespace spotweld::testing
