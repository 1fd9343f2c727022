#include "dsa/dsa_layer_problem.hpp"

namespace spotweld::testing {
namespace {

using DsaBlock = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, DsaBlock, EachIsa::all(), EachIsa::name);

using OnHost = Placed<HostTensor>;

void expect_layer(const Batch& batch, const LayerShape& shape) {
  LayerCheck(batch, shape, OnHost(layer_problem(batch, shape)).run()).run();
}

TEST_P(DsaBlock, ALayerFollowsItsFormulas) {
  for (const DType dtype : kActivationDTypes) {
    SCOPED_TRACE(name_of(dtype));
    expect_layer(mixed_batch(), {.dtype = dtype});
    expect_layer(mixed_batch(), {dtype, 13, 7, 33, 33 + 64, 9, 5, 3, 7, 11, {6, 2, false}});
    expect_layer(mixed_batch(), {.dtype = dtype, .latent = 128, .entry = 260});
  }
}

TEST(DsaLayer, TakesALongCallInChunks) { expect_layer(batch_of_two_chunks(), {DType::kFloat32}); }

TEST(DsaLayer, KeepsEachTokensRowOfTheTableAcrossChunks) {
  Batch batch(dsa::Layer::kChunkTokens + 3, 1, 4);
  for (std::int64_t t = 0; t < batch.sequences; ++t) batch.add(t, t < 1000 ? -1 : t % 4);
  batch.names_sequences = false;
  expect_layer(batch, {DType::kFloat32});
}

TEST_P(DsaBlock, UpTo16TokensGetTheBitsTheyGetAlone) {
  const Problem p = layer_problem(mixed_batch(), {});
  const Tensors alone = OnHost(p).run(1);
  for (const int step : {3, 16}) expect_same_bytes(OnHost(p).run(step), alone);
}

TEST_P(DsaBlock, ARejectedDraftLeavesNoTrace) {
  const Batch batch = Batch(1, 4, 8).add(0, 18, 8);
  Problem p = layer_problem(batch, {});
  const Tensors expected = OnHost(p).run(1);

  Problem draft = p;
  draft.tensors.at("x") = HostTensor::random(DType::kBFloat16, p.tensors.at("x").view().shape, 99);
  const Tensors drafted = OnHost(draft).run();
  for (const char* name : {"latents", "keys", "pools"}) p.tensors.at(name) = drafted.at(name);
  expect_same_bytes(OnHost(p).run(1), expected);
}

TEST_P(DsaBlock, OfEqualScoresTheEarlierPoolWins) {
  const auto scores = HostTensor::of<float>(DType::kFloat32, {1, 5}, {1, -0.0F, 0, NAN, 0});
  const Tensors after = OnHost(select_problem(scores, {10}, {6, 2, true})).run();
  EXPECT_EQ(after.at("out").bytes(),
            index_tensor(DType::kInt32, {1, 7}, {0, 1, 2, 3, 6, 7, 10}).bytes());
}

TEST(DsaLayer, MayWriteOverItsInput) {
  const Problem p = layer_problem(mixed_batch(), {});
  Problem in_place = p;
  in_place.call = [&](Views v) {
    v["out"] = v["x"];
    p.call(v);
  };
  EXPECT_EQ(OnHost(in_place).run().at("x").bytes(), OnHost(p).run().at("out").bytes());
}

/// Also checks that nothing was written.
std::string error_of_layer(const Batch& batch, const std::function<void(Views&)>& change = {}) {
  const Problem p = layer_problem(batch, {});
  Problem changed = p;
  std::string message;
  changed.call = [&](Views v) {
    if (change) change(v);
    message = error_of([&] { p.call(v); });
  };
  expect_same_bytes(OnHost(changed).run(), p.tensors);
  return message;
}

TEST(DsaLayer, RefusesALostToken) {
  Batch batch = Batch(2, 2, 8).add(0, 3);
  EXPECT_EQ(error_of_layer(Batch(batch).add(1, 16)),
            "dsa.Layer: positions must be below 16, got 16");
  EXPECT_EQ(error_of_layer(Batch(batch).add(2, 0)),
            "dsa.Layer: seq_ids must be at least 0 and below 2, got 2");
  batch.table[3] = 4;
  expect_layer(Batch(batch).add(1, 7), {});
  EXPECT_EQ(error_of_layer(batch.add(1, 8)),
            "dsa.Layer: block_table must be at least 0 and below 4, got 4");
}

TEST(DsaLayer, RefusesOperandsThatDoNotFit) {
  const auto shortened = [](const char* name, int axis) {
    return error_of_layer(Batch(2, 2, 8).add(0, 0, 3), [&](Views& v) { --v[name].shape[axis]; });
  };
  EXPECT_EQ(shortened("x", 1), "dsa.Layer: x shape must be [3, 40], got [3, 39]");
  EXPECT_EQ(shortened("out_proj", 1), "dsa.Layer: out_proj shape must be [40, 24], got [40, 23]");
  EXPECT_EQ(shortened("pools", 0), "dsa.Layer: pools shape must be [4, 2, 16], got [3, 2, 16]");
  EXPECT_EQ(shortened("positions", 0), "dsa.Layer: positions shape must be [3], got [2]");
  EXPECT_TRUE(shortened("scratch", 0).starts_with("dsa.Layer: scratch "));
}

}  // namespace
}  // namespace spotweld::testing
