// Each of attention's GPU kernels: its values, its bounds, and dependent launch.
#include "attention/attention_problem.hpp"
#include "support/gpu_problem.cuh"

namespace spotweld::testing {
namespace {

/// Between them, these reach every kernel with every way of loading its keys.
std::vector<AttentionCase> attention_cases() {
  using K = KeyLayout;
  constexpr auto kEightBits = AttentionPrecision::kFp8;
  return {
      {"decode", K::kBatched, {1, 1}},
      {"decode of narrow heads", K::kPacked, {16, 0, 3}, 45, kF16, 5, 1, 40, 24},
      {"decode with KV splits", K::kPaged, {2, 1}, 525, kBf16, 4, 2, 128, 128},
      {"decode of an FP8 cache", K::kPagedFp8, {1}, 275, kBf16, 2, 2, 256, 256},
      {"prefill", K::kBatched, {70, 70}, 135, kBf16, 2, 1, 128, 128},
      {"prefill of more tiles than the ring holds", K::kBatched, {17}, 650, kF16},
      {"prefill of narrow heads", K::kPacked, {20, 2, 17}, 30, kF16, 3, 3, 72, 40},
      {"prefill of narrow values", K::kPacked, {17}, 100, kBf16, 1, 1, 192, 128},
      {"prefill from pages", K::kPaged, {1, 33}, 85, kBf16, 1, 1, 256, 256},
      {"prefill from an FP8 cache", K::kPagedFp8, {40, 1}, 135, kBf16, 2, 1, 128, 128},
      {"prefill in 8 bits", K::kBatched, {70, 70}, 135, kBf16, 2, 1, 128, 128, 5, 0, kEightBits},
      {"packed prefill in 8 bits",
       K::kPacked,
       {17, 1, 20},
       30,
       kF16,
       2,
       2,
       40,
       40,
       5,
       0,
       kEightBits},
      {"plain kernel", K::kBatched, {5, 5}, 45, kF32, 2, 1, 7, 33},
      {"plain kernel on wide heads", K::kPagedFp8, {1, 17}, 20, kBf16, 1, 1, 512, 320},
  };
}

/// The CPU's result is the reference, and the Python tests hold both to FP64.
void expect_the_cpus_result(const AttentionCase& c, int offset = 0) {
  SCOPED_TRACE(c.name);
  const Problem p = problem_of(c);
  const Tensors actual = on_gpu(p, offset), expected = on_cpu(p);
  // Each weight is off by up to half an ulp, and the values are below 6.
  const bool is_8_bits = c.precision == AttentionPrecision::kFp8;
  expect_near(actual.at("out"), expected.at("out"),
              3 * (is_8_bits ? 0x1p-3 : ulp_of(c.dtype)) + 1e-5);
  expect_near(actual.at("lse"), expected.at("lse"), is_8_bits ? 0.125 : 1e-4);
}

TEST_P(Gpu, AttentionStaysInsideItsBuffers) {
  for (const AttentionCase& c : attention_cases()) expect_the_cpus_result(c);
  expect_the_cpus_result({"unaligned", KeyLayout::kPaged, {1, 17}}, 1);
}

TEST_P(Gpu, AttentionSchedulesManyTilesDynamically) {
  expect_the_cpus_result({"410 tiles", KeyLayout::kBatched, {17, 17}, 15, kBf16, 205, 205, 8, 8});
}

TEST_P(Gpu, AttentionDecodesMoreSequencesThanACtaHasThreads) {
  Integers queries(131, 0);
  queries[0] = queries[129] = 1, queries[130] = 3;
  expect_the_cpus_result({"131 sequences", KeyLayout::kPaged, queries, 260});
}

TEST_P(Gpu, AttentionTouchesNothingOutsideForABadPageLengthOrOffset) {
  for (const AttentionCase& c : attention_cases()) {
    for (const char* name : {"block_table", "lengths", "cu_seqlens_q", "cu_seqlens_k"}) {
      SCOPED_TRACE(std::string(c.name) + ", " + name);
      Problem p = problem_of(c);
      if (!p.tensors.contains(name)) continue;
      // The last element is the largest that is in range.
      const TensorView view = p.tensors.at(name).view();
      const std::int32_t value = ++static_cast<std::int32_t*>(view.data)[view.numel() - 1];
      on_gpu(p);
      EXPECT_NE(take_fault().find("got " + std::to_string(value)), std::string::npos);
    }
  }
}

TEST_P(Gpu, AttentionReadsNothingBeforeThePredecessorHasFinished) {
  for (const AttentionCase& c : attention_cases()) {
    SCOPED_TRACE(c.name);
    const Problem p = problem_of(c);
    expect_late_values_are_used(p);
    // The decode kernel reads these early, and must notice a change in any one of them.
    for (const char* name : {"block_table", "lengths", "cu_seqlens_q"}) {
      if (p.tensors.contains(name)) expect_late_values_are_used(p, name);
    }
  }
}

}  // namespace
}  // namespace spotweld::testing
