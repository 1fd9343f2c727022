// Each C function gives the bytes of its C++ twin. No two inputs are equal, so a swap shows.
#include <algorithm>
#include <deque>
#include <utility>

#include "support/capi_support.hpp"

namespace spotweld::testing {
namespace {

/// An output for each language.
struct Twins {
  HostTensor c;
  HostTensor cpp;
};

class CTwin : public ::testing::Test {
 protected:
  TensorView input(const Dims& shape, DType dtype = kBf16) {
    return keep(HostTensor::random(dtype, shape, static_cast<unsigned>(inputs_.size())));
  }
  TensorView indices(const std::vector<std::int32_t>& values) {
    return keep(HostTensor::of(DType::kInt32, {std::ssize(values)}, values));
  }
  TensorView reals(const Dims& shape, const std::vector<float>& values) {
    return keep(HostTensor::of(kF32, shape, values));
  }
  QuantizedView quantized(const Dims& shape, const Scheme& scheme) {
    const QuantizedView q{keep({scheme.dtype, data_shape(shape, scheme)}),
                          keep({scheme.scale_dtype, scale_shape(shape, scheme)}), scheme};
    quantize(input(shape), {q});
    return q;
  }

  /// Both must have been written, with the same bytes, by the end of the test.
  const Twins& output(const Dims& shape, DType dtype = kBf16) {
    return outputs_.emplace_back(Twins{{dtype, shape}, {dtype, shape}});
  }
  /// C's, then C++'s.
  std::pair<QuantizedView, QuantizedView> output(const Dims& shape, const Scheme& scheme) {
    const Twins& data = output(data_shape(shape, scheme), scheme.dtype);
    const Twins& scale = output(scale_shape(shape, scheme), scheme.scale_dtype);
    const auto global = scheme == kNvfp4 ? std::optional(reals({1}, {3})) : std::nullopt;
    return {{data.c.view(), scale.c.view(), scheme, global},
            {data.cpp.view(), scale.cpp.view(), scheme, global}};
  }

  void TearDown() override {
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      const Bytes& expected = outputs_[i].cpp.bytes();
      EXPECT_NE(expected, Bytes(expected.size(), 0xFF)) << "output " << i;
      EXPECT_EQ(outputs_[i].c.bytes(), expected) << "output " << i;
    }
  }

  CViews c;
  const Dims rows{3, 256};

 private:
  TensorView keep(HostTensor tensor) { return inputs_.emplace_back(std::move(tensor)).view(); }

  std::deque<HostTensor> inputs_;
  std::deque<Twins> outputs_;
};

TEST_F(CTwin, PlainNorms) {
  const auto x = input(rows), residual = input(rows), weight = input({256}), bias = input({256});
  const auto &rms = output(rows), &layer = output(rows);
  rmsnorm(x, weight, 0.1F, 1, rms.cpp.view());
  expect_ok(spotweld_rmsnorm(c(x), c(weight), 0.1F, 1, c.out(rms.c), nullptr));
  layernorm(x, weight, bias, 0.1F, layer.cpp.view());
  expect_ok(spotweld_layernorm(c(x), c(weight), c(bias), 0.1F, c.out(layer.c), nullptr));

  const auto &sum = output(rows), &y = output(rows);
  add_rmsnorm(x, residual, weight, 0.1F, 1, sum.cpp.view(), y.cpp.view());
  expect_ok(
      spotweld_add_rmsnorm(c(x), c(residual), c(weight), 0.1F, 1, c(sum.c), c.out(y.c), nullptr));
  for (const bool biased : {false, true}) {
    const auto &added = output(rows), &z = output(rows);
    add_layernorm(x, residual, weight, biased ? std::optional(bias) : std::nullopt, 0.1F,
                  added.cpp.view(), z.cpp.view());
    expect_ok(spotweld_add_layernorm(c(x), c(residual), c(weight), biased ? c(bias) : nullptr, 0.1F,
                                     c(added.c), c.out(z.c), nullptr));
  }
}

TEST_F(CTwin, ModulatedNorms) {
  const auto x = input(rows), residual = input(rows), gate = input(rows), gate_bias = input({256});
  const auto input_scale = input({1}, kF32), weight = input({256}), bias = input({256});
  const auto scale = input(rows), scale_bias = input({256});
  const auto shift = input(rows), shift_bias = input({256});
  const ResidualSum sum{x, residual, gate, gate_bias, input_scale};
  const SpotweldResidualSum c_sum{c(x), c(residual), c(gate), c(gate_bias), c(input_scale)};
  const SpotweldModulation modulation{c(weight),     c(bias),  c(scale),
                                      c(scale_bias), c(shift), c(shift_bias)};

  const auto &r = output(rows), &y = output(rows), &bare = output(rows), &gated = output(rows);
  modulated_layernorm(sum, {weight, bias, scale, scale_bias, shift, shift_bias}, 0.1F, r.cpp.view(),
                      y.cpp.view());
  expect_ok(spotweld_modulated_layernorm(&c_sum, &modulation, 0.1F, c(r.c), c.out(y.c), nullptr));
  modulated_layernorm(sum, {}, 0.1F, {}, bare.cpp.view());
  expect_ok(spotweld_modulated_layernorm(&c_sum, nullptr, 0.1F, nullptr, c.out(bare.c), nullptr));
  gated_residual(sum, gated.cpp.view());
  expect_ok(spotweld_gated_residual(&c_sum, c(gated.c), nullptr));
}

TEST_F(CTwin, ActivationsAndSoftmax) {
  const auto x = input({4, 6}, kF32), mask = input({6}, kF32);
  for (const auto& [form, c_form] : {std::pair(GeluForm::kExact, SPOTWELD_GELU_EXACT),
                                     std::pair(GeluForm::kTanh, SPOTWELD_GELU_TANH)}) {
    const auto &y = output({4, 6}, kF32), &gated = output({2, 6}, kF32);
    gelu(x, form, y.cpp.view());
    expect_ok(spotweld_gelu(c(x), c_form, c.out(y.c), nullptr));
    geglu(x, 0, form, gated.cpp.view());
    expect_ok(spotweld_geglu(c(x), 0, c_form, c.out(gated.c), nullptr));
  }
  const auto &gated = output({4, 3}, kF32), &p = output({4, 6}, kF32);
  swiglu(x, -1, gated.cpp.view());
  expect_ok(spotweld_swiglu(c(x), -1, c.out(gated.c), nullptr));
  softmax(x, 0, mask, p.cpp.view());
  expect_ok(spotweld_softmax(c(x), 0, c(mask), c(p.c), nullptr));
}

TEST_F(CTwin, StridedViews) {
  TensorView x = input({6, 6});
  x.strides = {1, 6};
  SpotweldTensor* transposed = c(x);
  transposed->strides = x.strides.begin();
  const Twins& y = output({6, 6});
  softmax(x, -1, {}, y.cpp.view());
  expect_ok(spotweld_softmax(transposed, -1, nullptr, c(y.c), nullptr));
}

TEST_F(CTwin, RopeTables) {
  const std::pair<RopeScaling, SpotweldRopeScaling> scalings[] = {
      {LinearScaling{}, {}},
      {LinearScaling{3}, {SPOTWELD_ROPE_LINEAR, 0, 3, 0, 0, 0, 0, 0, 0}},
      {Llama3Scaling{}, {SPOTWELD_ROPE_LLAMA3, 0, 0, 0, 0, 0, 0, 0, 0}},
      {Llama3Scaling{3, 512, 2, 7}, {SPOTWELD_ROPE_LLAMA3, 0, 3, 512, 2, 7, 0, 0, 0}},
      {YarnScaling{3, 512}, {SPOTWELD_ROPE_YARN, 0, 3, 512, 0, 0, 0, 0, 0}},
      {YarnScaling{3, 512, 2, 9, false, 1.5}, {SPOTWELD_ROPE_YARN, 1, 3, 512, 0, 0, 2, 9, 1.5}}};
  for (const auto& [scaling, c_scaling] : scalings) {
    const auto &cos = output({5, 32}, kF32), &sin = output({5, 32}, kF32);
    precompute_rope_embeddings(1e4, scaling, cos.cpp.view(), sin.cpp.view());
    expect_ok(spotweld_precompute_rope_embeddings(
        1e4, c_scaling.factor == 0 && c_scaling.kind == 0 ? nullptr : &c_scaling, c(cos.c),
        c(sin.c), nullptr));
  }
}

TEST_F(CTwin, Rotations) {
  const auto q = input({3, 2, 8}), k = input({3, 2, 8}), cos = input({5, 4}), sin = input({5, 4});
  const auto positions = indices({4, 0, 2}), q_weight = input({8}), k_weight = input({8});
  for (const bool interleaved : {false, true}) {
    const Rotation rotation{cos, sin, positions, interleaved};
    const SpotweldRotation c_rotation{c(cos), c(sin), c(positions), interleaved};
    const auto &q1 = output(q.shape), &k1 = output(k.shape);
    apply_rotary_pos_emb({q, k}, rotation, {q1.cpp.view(), k1.cpp.view()});
    expect_ok(spotweld_apply_rotary_pos_emb(c(q), c(k), &c_rotation, c(q1.c), c(k1.c), nullptr));
    const auto &q2 = output(q.shape), &k2 = output(k.shape);
    qk_norm_rope({q, k}, {q_weight, k_weight, 0.1F, 1}, rotation, {q2.cpp.view(), k2.cpp.view()});
    expect_ok(spotweld_qk_norm_rope(c(q), c(k), c(q_weight), c(k_weight), 0.1F, 1, &c_rotation,
                                    c(q2.c), c(k2.c), nullptr));
  }
}

TEST_F(CTwin, CacheWrites) {
  const auto q = input({3, 4, 16}), k = input({3, 2, 16}), v = input({3, 2, 8});
  const auto q_weight = input({16}), k_weight = input({16});
  const auto cos = input({3, 8}), sin = input({3, 8});
  const auto slots = indices({5, -1, 0}), v_scale = reals({2}, {0.1F, 0.2F});
  const auto caches = [&] {
    const Twins& keys = output({2, 3, 2, 16}, DType::kFloat8E4M3);
    const Twins& values = output({2, 3, 2, 8}, DType::kFloat8E4M3);
    return std::pair(SpotweldKvCache{*c(keys.c), *c(values.c), {0.3F, nullptr}, {0, c(v_scale)}},
                     KvCache{keys.cpp.view(), values.cpp.view(), 0.3F, v_scale});
  };
  const auto [c_alone, alone] = caches();
  write_kv_cache(k, v, alone, slots);
  expect_ok(spotweld_write_kv_cache(c(k), c(v), &c_alone, c(slots), nullptr));

  const SpotweldRotation rotation{c(cos), c(sin), nullptr, 0};
  for (const bool normed : {false, true}) {
    const auto [c_cache, cache] = caches();
    const auto &q_out = output(q.shape), &k_out = output(k.shape);
    const auto norm = normed ? std::optional(QkNorm{q_weight, k_weight, 0.1F, 1}) : std::nullopt;
    qk_norm_rope_and_cache({q, k}, v, norm, {cos, sin}, {q_out.cpp.view(), k_out.cpp.view()}, cache,
                           slots);
    expect_ok(spotweld_qk_norm_rope_and_cache(c(q), c(k), c(v), normed ? c(q_weight) : nullptr,
                                              normed ? c(k_weight) : nullptr, 0.1F, 1, &rotation,
                                              c(q_out.c), c(k_out.c), &c_cache, c(slots), nullptr));
  }
}

TEST_F(CTwin, MergeAttention) {
  const auto a = input(rows), b = input(rows), lse_a = input({3}, kF32), lse_b = input({3}, kF32);
  const auto &out = output(rows), &lse = output({3}, kF32);
  merge_attention({a, lse_a}, {b, lse_b}, {out.cpp.view(), lse.cpp.view()});
  expect_ok(spotweld_merge_attention(c(a), c(lse_a), c(b), c(lse_b), c(out.c), c(lse.c), nullptr));
}

TEST_F(CTwin, Samplers) {
  const auto logits = input({64, 100});
  const auto heat = reals({64}, std::vector(64, 2.0F)), seeds = indices(std::vector(64, 5));
  const RandomKey key{7, 3};
  const SpotweldRandomKey c_key{SPOTWELD_NUMBER(7), SPOTWELD_NUMBER(3)};
  const std::pair<SamplingOptions, SpotweldSamplingOptions> cases[] = {
      {{}, {}},
      {{0.0}, {SPOTWELD_NUMBER(0), {}, {}, {}}},
      {{.top_p = 0.0}, {{}, {}, SPOTWELD_NUMBER(0), {}}},
      {{.min_p = 0.3}, {{}, {}, {}, SPOTWELD_NUMBER(0.3)}},
      {{heat, 30, 0.7},
       {SPOTWELD_PER_ROW(c(heat)), SPOTWELD_NUMBER(30), SPOTWELD_NUMBER(0.7), {}}}};
  for (const auto& [options, c_options] : cases) {
    const Twins& ids = output({64}, DType::kInt64);
    sample(logits, options, key, ids.cpp.view());
    expect_ok(spotweld_sample(c(logits), &c_options, &c_key, c(ids.c), nullptr));
  }

  const auto &ids = output({64}, DType::kInt64), &logprob = output({64}, kF32),
             &valid = output({64}, DType::kBool);
  const SpotweldRandomKey seeded{SPOTWELD_PER_ROW(c(seeds)), {}};
  sample_with_info(logits, {}, {seeds}, {ids.cpp.view(), logprob.cpp.view(), valid.cpp.view()});
  expect_ok(spotweld_sample_with_info(c(logits), nullptr, &seeded, c(ids.c), c(logprob.c),
                                      c(valid.c), nullptr));

  const auto &by_k = output({64}, DType::kInt64), &by_p = output({64}, DType::kInt64);
  const SpotweldInteger k = SPOTWELD_NUMBER(5);
  const SpotweldReal p = SPOTWELD_NUMBER(0.5), temperature = SPOTWELD_NUMBER(0.3);
  top_k_sampling(logits, 5, 1.0, key, by_k.cpp.view());
  expect_ok(spotweld_top_k_sampling(c(logits), &k, nullptr, &c_key, c(by_k.c), nullptr));
  top_p_sampling(logits, 0.5, 0.3, key, by_p.cpp.view());
  expect_ok(spotweld_top_p_sampling(c(logits), &p, &temperature, &c_key, c(by_p.c), nullptr));
}

TEST_F(CTwin, AdjustedSamplers) {
  const auto logits = input({2, 3, 40}), bias = input({40});
  const auto draft_probs = reals({2, 2, 40}, std::vector(160, 0.025F));
  const auto integers = [](const Dims& shape, const std::vector<int>& values) {
    return HostTensor::of(DType::kInt32, shape, values);
  };
  std::vector<int> seen(40, 3);
  std::fill_n(seen.begin(), 20, 0);
  const HostTensor allowed = integers({2}, {0x5555FFFF, -1}), prompt = integers({2}, {0xFF, 0}),
                   counts = integers({40}, seen), drafts = integers({2, 2}, {1, 2, 3, -1});
  const LogitAdjustments adjustments{
      allowed.view(), bias, counts.view(), prompt.view(), 1.5, 0.1, 0.3};
  const SpotweldLogitAdjustments c_adjustments{c(allowed),
                                               c(bias),
                                               c(counts),
                                               c(prompt),
                                               SPOTWELD_NUMBER(1.5),
                                               SPOTWELD_NUMBER(0.1),
                                               SPOTWELD_NUMBER(0.3)};
  const SamplingOptions options{.top_p = 0.9};
  const SpotweldSamplingOptions c_options{{}, {}, SPOTWELD_NUMBER(0.9), {}};
  const RandomKey key{7, 3};
  const SpotweldRandomKey c_key{SPOTWELD_NUMBER(7), SPOTWELD_NUMBER(3)};

  const Twins& drawn = output({2, 3}, DType::kInt64);
  sample(logits, adjustments, options, key, drawn.cpp.view());
  expect_ok(
      spotweld_sample_adjusted(c(logits), &c_adjustments, &c_options, &c_key, c(drawn.c), nullptr));

  const auto &ids = output({2, 3}, DType::kInt64), &logprob = output({2, 3}, kF32),
             &valid = output({2, 3}, DType::kBool), &top_ids = output({2, 3, 4}, DType::kInt64),
             &top = output({2, 3, 4}, kF32);
  sample_with_info(logits, adjustments, options, key,
                   {ids.cpp.view(), logprob.cpp.view(), valid.cpp.view()},
                   TopLogprobs{top_ids.cpp.view(), top.cpp.view()});
  expect_ok(spotweld_sample_adjusted_with_info(c(logits), &c_adjustments, &c_options, &c_key,
                                               c(ids.c), c(logprob.c), c(valid.c), c(top_ids.c),
                                               c(top.c), nullptr));

  const auto &probs = output({2, 3, 40}, kF32), &scores = output({2, 3, 40}, kF32);
  sampling_distribution(logits, adjustments, options, probs.cpp.view());
  expect_ok(
      spotweld_sampling_distribution(c(logits), &c_adjustments, &c_options, c(probs.c), nullptr));
  process_logits(logits, adjustments, {}, scores.cpp.view());
  expect_ok(spotweld_process_logits(c(logits), &c_adjustments, nullptr, c(scores.c), nullptr));

  const auto &verified = output({2, 3}, DType::kInt64), &accepted = output({2}, DType::kInt64);
  verify_draft(logits, {drafts.view(), draft_probs}, adjustments, options, key,
               {verified.cpp.view(), accepted.cpp.view()});
  expect_ok(spotweld_verify_draft(c(logits), c(drafts), c(draft_probs), &c_adjustments, &c_options,
                                  &c_key, c(verified.c), c(accepted.c), nullptr));
}

TEST_F(CTwin, Quantizers) {
  const auto x = input(rows);
  // The floors show only in a block of zeros, which the last row is.
  std::fill_n(static_cast<std::uint16_t*>(x.data) + 512, 256, 0);
  for (const auto& [scheme, c_scheme] : kSchemePairs) {
    const auto [c_q, q] = output(rows, scheme);
    quantize(x, {q});
    expect_ok(spotweld_quantize(c(x), c.out(c_q, c_scheme), nullptr));
    const Twins& back = output(rows, kF32);
    dequantize(q, back.cpp.view());
    expect_ok(spotweld_dequantize(c(q, c_scheme), c(back.c), nullptr));

    const auto [c_fixed, fixed] = output(rows, scheme);
    const auto other = input(rows), scratch = input(rows);
    SpotweldOutput* out = c.out(c_fixed, c_scheme);
    out->static_scale = c(q.scale);
    quantize(other, {fixed, q.scale});
    expect_ok(spotweld_quantize(c(other), out, nullptr));

    const auto [c_fused, fused] = output(rows, scheme);
    out = c.out(c_fused, c_scheme);
    out->scratch = c(scratch);
    gelu(x, GeluForm::kExact, QuantizedOutput{fused, {}, scratch});
    expect_ok(spotweld_gelu(c(x), SPOTWELD_GELU_EXACT, out, nullptr));
  }
}

TEST_F(CTwin, GlobalScale) {
  const auto x = input(rows);
  const Twins& out = output({1}, kF32);
  derive_global_scale(x, out.cpp.view());
  expect_ok(spotweld_derive_global_scale(c(x), c(out.c), nullptr));
}

TEST_F(CTwin, Fnuz) {
  Scheme scheme = kFp8Group;
  SpotweldScheme c_scheme = kGroup;
  scheme.dtype = DType::kFloat8E4M3Fnuz;
  c_scheme.dtype = SPOTWELD_FLOAT8_E4M3FNUZ;
  const QuantizedView q = quantized(rows, kFp8Group);
  const auto [c_out, out] = output(rows, scheme);
  to_e4m3fnuz(q, out);
  expect_ok(spotweld_to_e4m3fnuz(c(q, kGroup), c(c_out, c_scheme), nullptr));
}

TEST_F(CTwin, Matmuls) {
  const auto x = input(rows), weight = input({256, 256}), bias = input({256}),
             residual = input(rows);
  const auto a = quantized(rows, kFp8Group), b = quantized({256, 256}, kFp8Group);
  for (const auto& [activation, c_activation] :
       {std::pair(Activation::kNone, SPOTWELD_ACTIVATION_NONE),
        std::pair(Activation::kGelu, SPOTWELD_ACTIVATION_GELU),
        std::pair(Activation::kTanhGelu, SPOTWELD_ACTIVATION_TANH_GELU),
        std::pair(Activation::kSilu, SPOTWELD_ACTIVATION_SILU)}) {
    const Epilogue epilogue{bias, activation, residual};
    const SpotweldEpilogue c_epilogue{c(bias), c_activation, c(residual)};
    const auto &y = output(rows, kF32), &scaled = output(rows, kF32);
    linear(x, weight, epilogue, y.cpp.view());
    expect_ok(spotweld_linear(c(x), c(weight), &c_epilogue, c(y.c), nullptr));
    scaled_mm(a, b, epilogue, scaled.cpp.view());
    expect_ok(spotweld_scaled_mm(c(a, kGroup), c(b, kGroup), &c_epilogue, c(scaled.c), nullptr));
    const auto [c_q, q] = output(rows, kFp8Group);
    scaled_mm(a, b, epilogue, kBf16, {q});
    expect_ok(spotweld_scaled_mm_quantized(c(a, kGroup), c(b, kGroup), &c_epilogue,
                                           SPOTWELD_BFLOAT16, c.out(c_q, kGroup), nullptr));
  }

  const auto experts = quantized({2, 8, 256}, kFp8Group);
  const auto offsets = indices({0, 1, 3}), ids = indices({1, 0});
  const Twins& y = output({3, 8});
  grouped_scaled_mm(a, experts, offsets, ids, y.cpp.view());
  expect_ok(spotweld_grouped_scaled_mm(c(a, kGroup), c(experts, kGroup), c(offsets), c(ids), c(y.c),
                                       nullptr));
}

TEST_F(CTwin, GatedLinear) {
  const auto x = input(rows), weight = input({16, 256});
  const Twins& y = output({3, 8});
  std::size_t bytes = 0;
  expect_ok(spotweld_gated_linear_scratch_bytes(c(x), c(weight), c(y.c), nullptr, &bytes));
  EXPECT_EQ(bytes, gated_linear_scratch_bytes(x, weight, y.cpp.view()));
  const HostTensor scratch(DType::kUInt8, {static_cast<std::int64_t>(bytes)});
  gated_linear(x, weight, Activation::kTanhGelu, y.cpp.view(), scratch.view());
  expect_ok(spotweld_gated_linear(c(x), c(weight), SPOTWELD_ACTIVATION_TANH_GELU, c(y.c),
                                  c(scratch.view()), nullptr));
  const HostTensor too_small(DType::kUInt8, {16});
  EXPECT_THROW(gated_linear(x, weight, Activation::kSilu, y.cpp.view(), too_small.view()),
               std::invalid_argument);
}

TEST_F(CTwin, GatedScaledMm) {
  const auto a = quantized(rows, kFp8Group), b = quantized({256, 256}, kFp8Group);
  const auto [c_q, q] = output({3, 128}, kFp8Group);
  std::size_t bytes = 0;
  expect_ok(spotweld_gated_scaled_mm_scratch_bytes(c(a, kGroup), c(b, kGroup), SPOTWELD_BFLOAT16,
                                                   c.out(c_q, kGroup), nullptr, &bytes));
  EXPECT_EQ(bytes, gated_scaled_mm_scratch_bytes(a, b, kBf16, QuantizedOutput{q}));
  const HostTensor scratch(DType::kUInt8, {static_cast<std::int64_t>(bytes)});
  gated_scaled_mm(a, b, Activation::kSilu, kBf16, QuantizedOutput{q}, scratch.view());
  expect_ok(spotweld_gated_scaled_mm(c(a, kGroup), c(b, kGroup), SPOTWELD_ACTIVATION_SILU,
                                     SPOTWELD_BFLOAT16, c.out(c_q, kGroup), c(scratch.view()),
                                     nullptr));
}

TEST_F(CTwin, TheLatentCache) {
  const auto kv = input(rows), rope = input({3, 64}), weight = input({256});
  const auto slots = indices({2, -1, 0}), scale = reals({1}, {0.3F});
  const std::pair<dsa::LatentCache, SpotweldLatentCache> scales[] = {
      {{}, {}}, {{{}, 0.7F}, {{}, 0.7F, nullptr}}, {{{}, scale}, {{}, 0, c(scale)}}};
  for (auto [cache, c_cache] : scales) {
    const auto &entries = output({4, 320}, DType::kUInt8), &back = output({3, 320});
    cache.entries = entries.cpp.view();
    c_cache.entries = *c(entries.c);
    dsa::latent_write({kv, rope}, weight, cache, slots, 0.1F);
    expect_ok(spotweld_latent_write(c(kv), c(rope), c(weight), &c_cache, c(slots), 0.1F, nullptr));
    dsa::latent_gather(cache, slots, 256, back.cpp.view());
    expect_ok(spotweld_latent_gather(&c_cache, c(slots), 256, c(back.c), nullptr));
  }
}

}  // namespace
}  // namespace spotweld::testing
