// The DSA block's C functions give the bytes of their C++ twins.
#include "dsa/dsa_layer_problem.hpp"
#include "support/capi_support.hpp"

namespace spotweld::testing {
namespace {

/// A problem's tensors as C's structs, which last as long as this does.
class InC {
 public:
  explicit InC(Views views) : views_(std::move(views)) {}

  /// Null if the problem has none.
  SpotweldTensor* operator[](const char* name) {
    return views_.contains(name) ? c_(views_.at(name)) : nullptr;
  }

  SpotweldTokens tokens() { return {at("block_table"), at("positions"), (*this)["seq_ids"]}; }
  SpotweldKeyWeights key_weights() { return {at("norm_weight"), at("norm_bias"), at("ape"), 0}; }
  SpotweldIndexCache index() { return {at("keys"), at("pools")}; }
  SpotweldLatentCache latents() { return {at("latents"), 0, (*this)["cache_scale"]}; }

  /// With the defaults of all options.
  SpotweldDsaWeights weights() {
    return {at("in_proj"),
            at("q_norm"),
            at("kv_norm"),
            key_weights(),
            at("q_proj"),
            at("key_up"),
            at("value_up"),
            at("out_proj"),
            0,
            0,
            0};
  }

  SpotweldStatus layer(const SpotweldDsaWeights* weights) {
    const SpotweldDsaCache cache{latents(), index()};
    const SpotweldTokens where = tokens();
    InC& c = *this;
    return spotweld_dsa_layer(weights, c["x"], &cache, &where, c["out"], c["scratch"], nullptr);
  }

 private:
  SpotweldTensor at(const char* name) { return *c_(views_.at(name)); }

  Views views_;
  CViews c_;
};

void expect_twins(Problem p, const std::function<SpotweldStatus(InC&)>& call) {
  const Tensors expected = Placed<HostTensor>(p).run();
  p.call = [&](const Views& views) {
    InC c(views);
    expect_ok(call(c));
  };
  expect_same_bytes(Placed<HostTensor>(p).run(), expected);
}

TEST(CDsaBlock, TheIndexer) {
  Batch decoding = Batch(2, 2, 8).add(0, 15).add(1, 6);
  decoding.names_sequences = false;
  for (const Batch& batch : {mixed_batch(), decoding}) {
    expect_twins(write_problem(batch, DType::kFloat32, 16, 4), [](InC& c) {
      const SpotweldKeyWeights weights = c.key_weights();
      const SpotweldIndexCache cache = c.index();
      const SpotweldTokens tokens = c.tokens();
      return spotweld_index_write(c["key"], c["gate"], &weights, &cache, &tokens, nullptr);
    });
    expect_twins(scores_problem(batch, kBf16, 3, 16), [](InC& c) {
      const SpotweldTokens tokens = c.tokens();
      return spotweld_index_scores(c["q"], c["weights"], c["pools"], 4, &tokens, 0.25F, c["out"],
                                   nullptr);
    });
  }
}

TEST(CDsaBlock, TheSelection) {
  const auto scores = HostTensor::random(DType::kFloat32, {2, 600}, 1);
  const auto expect_selection = [&](const dsa::Selection& cpp, const SpotweldSelection* selection) {
    expect_twins(select_problem(scores, {22, 600 * cpp.pool_size}, cpp), [&](InC& c) {
      return spotweld_select_tokens(c["scores"], c["positions"], selection, c["out"], nullptr);
    });
  };
  const SpotweldSelection given{9, 3, SPOTWELD_SELECTION_NO_TAIL};
  expect_selection({9, 3, false}, &given);
  expect_selection({}, nullptr);
}

TEST(CDsaBlock, TheAttentionAndItsProjections) {
  expect_twins(attention_problem(mixed_batch(), kBf16, {3, 16, 20}), [](InC& c) {
    const SpotweldLatentCache cache = c.latents();
    const SpotweldTokens tokens = c.tokens();
    return spotweld_sparse_attention(c["q"], &cache, c["indices"], &tokens, 0.5F, c["out"],
                                     c["scratch"], nullptr);
  });
  expect_twins(head_linear_problem(kBf16, kBf16, {2, 3, 4, 5}),
               [](InC& c) { return spotweld_head_linear(c["x"], c["weight"], c["out"], nullptr); });
}

TEST(CDsaBlock, TheAttentionsQueryNeedsNoMemoryAndNoGpu) {
  const auto q = TensorView::contiguous(nullptr, kBf16, Device::cuda(), {2, 64, 512});
  const auto indices = TensorView::contiguous(nullptr, DType::kInt32, Device::cuda(), {2, 2051});
  CViews c;
  std::size_t bytes = 0;
  expect_ok(spotweld_sparse_attention_scratch_bytes(c(q), c(indices), &bytes));
  EXPECT_GT(bytes, 0);
  EXPECT_EQ(bytes, dsa::sparse_attention_scratch_bytes(q, indices));
  expect_refused(spotweld_sparse_attention_scratch_bytes(c(q), c(indices), nullptr),
                 "sparse_attention: bytes must be given, got null");
}

TEST(CDsaBlock, TheLayerWithItsDefaults) {
  const Batch batch = mixed_batch();
  expect_twins(layer_problem(batch, {.dtype = DType::kFloat32, .selection = {}}), [&](InC& c) {
    const SpotweldDsaWeights weights = c.weights();
    std::size_t bytes = 0;
    expect_ok(spotweld_dsa_layer_scratch_bytes(&weights, batch.count(), batch.capacity(), &bytes));
    EXPECT_EQ(bytes, c["scratch"]->shape.sizes[0]);
    return c.layer(&weights);
  });
}

TEST(CDsaBlock, TheLayerWithEveryOption) {
  const LayerShape shape{.selection = {6, 2, false}};
  Problem p = layer_problem(mixed_batch(), shape);
  p.call = [&](const Views& v) {
    dsa::LayerWeights weights = layer_weights_of(v, shape.selection);
    weights.eps = 0.5F;
    weights.key.eps = 0.25F;
    const dsa::Layer layer(weights);
    layer(v.at("x"), layer_cache_of(v), tokens_of(v), v.at("out"), v.at("scratch"));
  };
  expect_twins(p, [](InC& c) {
    SpotweldDsaWeights weights = c.weights();
    weights.eps = 0.5F;
    weights.key.eps = 0.25F;
    weights.top_k = 6;
    weights.selection_flags = SPOTWELD_SELECTION_NO_TAIL;
    return c.layer(&weights);
  });
}

TEST(CDsaBlock, RefusesNullsAndUnknownFlags) {
  const Problem p = layer_problem(mixed_batch(), {});
  InC c(views_of(p.tensors));
  SpotweldDsaWeights weights = c.weights();
  expect_refused(c.layer(nullptr), "dsa.Layer: weights must be given, got null");
  expect_refused(c.layer(&weights), "dsa.Layer: scratch must be given, got null");
  expect_refused(spotweld_dsa_layer(&weights, c["x"], nullptr, nullptr, c["out"], c["x"], nullptr),
                 "dsa.Layer: cache must be given, got null");
  expect_refused(spotweld_index_scores(c["x"], c["x"], c["x"], 4, nullptr, 1, c["out"], nullptr),
                 "index_scores: tokens must be given, got null");

  weights.selection_flags = 2;
  expect_refused(c.layer(&weights),
                 "dsa.Layer: selection_flags must be SPOTWELD_SELECTION_* bits, got 2");
  const SpotweldSelection selection{0, 0, 3};
  expect_refused(spotweld_select_tokens(c["x"], c["positions"], &selection, c["out"], nullptr),
                 "select_tokens: selection flags must be SPOTWELD_SELECTION_* bits, got 3");
}

}  // namespace
}  // namespace spotweld::testing
