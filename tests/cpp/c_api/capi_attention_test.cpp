// Attention's C functions give the bytes of their C++ twins.
#include "attention/attention_problem.hpp"
#include "support/capi_support.hpp"

namespace spotweld::testing {
namespace {

class CAttention : public ::testing::Test {
 protected:
  /// Runs both calls on fresh copies of the case's tensors.
  template <class Cpp, class C>
  void expect_same_result(const AttentionCase& tensors, Cpp in_cpp, C in_c) {
    Problem p = problem_of(tensors);
    p.call = in_cpp;
    const Tensors expected = on_cpu(p);
    p.call = [&](const Views& v) { expect_ok(in_c(v)); };
    expect_same_bytes(on_cpu(p), expected);
  }

  SpotweldAttentionResult result(const Views& v) {
    return {{c(v.at("out")), nullptr, nullptr, nullptr}, c(v.at("lse"))};
  }

  SpotweldStatus attend(const Views& v, const SpotweldAttentionSequences* sequences,
                        const SpotweldAttentionOptions* options,
                        SpotweldAttentionPrecision precision = SPOTWELD_PRECISION_FULL) {
    const SpotweldAttentionResult to = result(v);
    return spotweld_attention(c(v.at("q")), c(v.at("k")), c(v.at("v")), sequences, options,
                              precision, &to, c(v.at("scratch")), nullptr);
  }

  SpotweldKvCache cache(const Views& v) {
    SpotweldKvCache views{*c(v.at("k")), *c(v.at("v")), {}, {}};
    if (v.contains("k_scale"))
      views.k_scale.tensor = c(v.at("k_scale")), views.v_scale.number = 0.75F;
    return views;
  }

  SpotweldPagedSequences pages(const Views& v) {
    return {*c(v.at("block_table")), *c(v.at("lengths")), c(v.at("cu_seqlens_q"))};
  }

  CViews c;
};

void attend_in_cpp(const Views& v, const AttentionSequences& sequences,
                   const AttentionOptions& options) {
  spotweld::attention(v.at("q"), v.at("k"), v.at("v"), sequences, options,
                      AttentionPrecision::kFull, attention_result(v), v.at("scratch"));
}

TEST_F(CAttention, NullStructsAreTheDefaults) {
  expect_same_result(
      {"", KeyLayout::kBatched, {3, 3}}, [](const Views& v) { attend_in_cpp(v, {}, {}); },
      [&](const Views& v) { return attend(v, nullptr, nullptr); });
}

TEST_F(CAttention, EveryOptionArrives) {
  const HostTensor starts = index_tensor(DType::kInt64, {2}, {17, 2});
  for (const bool causal : {false, true}) {
    expect_same_result(
        {"", KeyLayout::kPacked, {3, 9}},
        [&](const Views& v) {
          AttentionSequences sequences = attention_sequences(v);
          sequences.key_starts = starts.view();
          attend_in_cpp(v, sequences, {causal, 0.3F, 7, 1, 2.5F, v.at("sinks")});
        },
        [&](const Views& v) {
          const SpotweldAttentionSequences sequences{
              c(v.at("cu_seqlens_q")), c(v.at("cu_seqlens_k")), c(v.at("lengths")), c(starts)};
          const SpotweldWindow window{7, 1};
          const std::uint32_t flags = causal ? SPOTWELD_ATTENTION_CAUSAL : 0;
          const SpotweldAttentionOptions options{flags, 0.3F, 2.5F, &window, c(v.at("sinks"))};
          return attend(v, &sequences, &options);
        });
  }
}

TEST_F(CAttention, OverAPagedCache) {
  for (const KeyLayout layout : {KeyLayout::kPaged, KeyLayout::kPagedFp8}) {
    const AttentionCase tensors{"", layout, {1, 4}};
    expect_same_result(tensors, problem_of(tensors).call, [&](const Views& v) {
      const SpotweldKvCache from = cache(v);
      const SpotweldPagedSequences sequences = pages(v);
      const SpotweldAttentionOptions options{SPOTWELD_ATTENTION_CAUSAL, 0, 0, nullptr,
                                             c(v.at("sinks"))};
      const SpotweldAttentionResult to = result(v);
      return spotweld_paged_attention(c(v.at("q")), &from, &sequences, &options, &to,
                                      c(v.at("scratch")), nullptr);
    });
  }
}

TEST_F(CAttention, TheQueriesNeedNoMemoryAndNoGpu) {
  for (const KeyLayout layout : {KeyLayout::kBatched, KeyLayout::kPaged}) {
    const AttentionCase tensors{"", layout, {20, 20}, 600};
    const Problem p = problem_of(tensors);
    Views v = views_of(p.tensors);
    for (auto& [name, view] : v) view.data = nullptr, view.device = Device::cuda();
    const SpotweldAttentionResult to = result(v);
    std::size_t bytes = 1;
    if (tensors.is_paged()) {
      const SpotweldKvCache from = cache(v);
      const SpotweldPagedSequences sequences = pages(v);
      expect_ok(spotweld_paged_attention_scratch_bytes(c(v["q"]), &from, &sequences, &to, &bytes));
      EXPECT_EQ(bytes, p.scratch_bytes(v));
    } else {
      expect_ok(spotweld_attention_scratch_bytes(c(v["q"]), c(v["k"]), c(v["v"]), nullptr,
                                                 SPOTWELD_PRECISION_FP8, &to, &bytes));
      EXPECT_EQ(bytes, attention_scratch_bytes(v["q"], v["k"], v["v"], {}, AttentionPrecision::kFp8,
                                               attention_result(v)));
    }
  }
}

TEST_F(CAttention, UnknownFlagsAndPrecisionsAreRefused) {
  Tensors tensors = attention_tensors({"", KeyLayout::kBatched, {1}});
  tensors.emplace("scratch", HostTensor(DType::kUInt8, {0}));
  const SpotweldAttentionOptions options{2, 0, 0, nullptr, nullptr};
  expect_refused(attend(views_of(tensors), nullptr, &options),
                 "attention: options flags must be SPOTWELD_ATTENTION_* bits, got 2");
  expect_refused(attend(views_of(tensors), nullptr, nullptr, 2),
                 "attention: precision must be from 0 to 1, got 2");
}

}  // namespace
}  // namespace spotweld::testing
