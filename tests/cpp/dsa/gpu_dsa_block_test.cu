// The DSA block's kernels: their values, their bounds, and dependent launch.
#include "dsa/dsa_layer_problem.hpp"
#include "support/gpu_problem.cuh"

namespace spotweld::testing {
namespace {

using ::testing::Message;

Tensors one_by_one(const Problem& p) { return Placed<DeviceTensor>(p).run(1); }

void expect_exact_out(const Problem& p, int offset = 0) {
  expect_near(on_gpu(p, offset).at("out"), on_cpu(p).at("out"), 0);
}

/// One token sees all of a long sequence. The rest see little, which keeps the sanitizers quick,
/// and the second is padding.
Batch one_long(std::int64_t tokens, std::int64_t length) {
  Batch batch(2, (length + 11) / 12, 12);
  batch.add(1, batch.capacity() - 1);
  for (std::int64_t t = 1; t < tokens; ++t) batch.add(t % 2, t == 1 ? -1 : (t - 2) * 7 % 36);
  return batch;
}

/// Token t is of sequence t.
Batch decoding(const Integers& positions) {
  Batch batch(std::ssize(positions), 6, 8);
  for (std::int64_t t = 0; t < batch.sequences; ++t) batch.add(t, positions[t]);
  batch.names_sequences = false;
  batch.dtype = DType::kInt64;
  return batch;
}

TEST_P(Gpu, DsaBlockWritesPoolsWhereverTheirMembersAre) {
  Batch shuffled = mixed_batch();
  std::shuffle(shuffled.positions.begin(), shuffled.positions.end(), std::minstd_rand(3));
  std::shuffle(shuffled.seq_ids.begin(), shuffled.seq_ids.end(), std::minstd_rand(3));
  int number = 0;
  for (const Batch& batch : {mixed_batch(), shuffled, decoding({7, -1, 47, 0, 2})}) {
    for (const auto& [dtype, width, pool_size] :
         {std::tuple{kBf16, 128, 4}, {kF16, 7, 8}, {kF32, 150, 4}, {kBf16, 16, 1}}) {
      SCOPED_TRACE(Message() << "case " << number++);
      const Problem p = write_problem(batch, dtype, width, pool_size);
      const Tensors actual = on_gpu(p, width % 2), expected = on_cpu(p);
      expect_near(actual.at("keys"), expected.at("keys"), 1e-5);
      // A pool inherits the ulp of any key, and those are below 8.
      expect_near(actual.at("pools"), expected.at("pools"), 8 * ulp_of(dtype) + 1e-5);
    }
  }
  const Problem p = write_problem(mixed_batch(), kBf16, 128, 4);
  expect_same_bytes(one_by_one(p), on_gpu(p));
}

TEST_P(Gpu, DsaBlockScoresExactlyByMmaAndByLanes) {
  // By mma: whole tiles, part of one, and two rounds of heads. Then by lanes, for each reason.
  for (const auto& [dtype, heads, width, offset] : {std::tuple{kBf16, 32, 128, 0},
                                                    {kF16, 5, 24, 0},
                                                    {kBf16, 41, 72, 0},
                                                    {kF32, 3, 16, 0},
                                                    {kF16, 3, 7, 0},
                                                    {kBf16, 2, 136, 0},
                                                    {kBf16, 3, 16, 1}}) {
    SCOPED_TRACE(Message() << name_of(dtype) << " " << heads << " " << width << " " << offset);
    expect_exact_out(scores_problem(one_long(7, 300), dtype, heads, width), offset);
  }
  // More turns than the GPU has warps, so that a run has several.
  expect_exact_out(scores_problem(one_long(100, 3000), kBf16, 33, 8));
  expect_exact_out(scores_problem(decoding({47, -1, 2, 20}), kF16, 8, 16));
}

TEST_P(Gpu, DsaBlockSelectsWhatTheCpuDoes) {
  const auto tied = [](const Dims& shape) { return small_integers(kF32, shape, 1); };
  const auto distinct = [](const Dims& shape) { return HostTensor::random(kF32, shape, 1); };
  const auto unusual = [](const Dims& shape) {
    const float values[] = {0.0F, -0.0F, -kInfinity, -kInfinity, 0x1p-140F, kInfinity, NAN};
    return drawn(kF32, shape, 1, [&](auto& engine) { return values[engine() % 7]; });
  };
  const auto equal = [](const Dims& shape) {
    return drawn(kF32, shape, 1, [](auto&) { return 1; });
  };
  int number = 0;
  for (const auto& [pools, selection] : {std::pair<int, dsa::Selection>{700, {2048, 4, true}},
                                         {9000, {21, 3, false}},
                                         {1500, {1100, 1, true}},
                                         {40, {4, 4, true}}}) {
    const std::int64_t last = (pools + 1) * selection.pool_size - 2;
    const Integers positions = {last, -1, 1, selection.top_k,
                                selection.top_k + selection.pool_size};
    const Dims shape = {std::ssize(positions), pools};
    for (const HostTensor& scores : {tied(shape), distinct(shape), unusual(shape), equal(shape)}) {
      SCOPED_TRACE(Message() << "case " << number++);
      const Problem p = select_problem(scores, positions, selection);
      expect_same_bytes(on_gpu(p), on_cpu(p));
    }
  }
  Integers many(400, 5);  // Enough tokens for the smaller blocks.
  many.front() = many.back() = 4 * 600;
  const Problem p = select_problem(tied({400, 600}), many, {40, 4, true});
  expect_same_bytes(on_gpu(p), on_cpu(p));
}

struct AttentionCase {
  const char* what;
  DType dtype;
  std::int64_t tokens;
  AttentionSizes sizes;
  int offset = 0;
};

void expect_attention(const AttentionCase& c) {
  SCOPED_TRACE(c.what);
  Batch batch = one_long(c.tokens, std::max<std::int64_t>(c.sizes.keys, 36));
  if (c.dtype == kF16) batch.dtype = DType::kInt64;
  const Problem p = attention_problem(batch, c.dtype, c.sizes);
  // The weights and the parts' results are each rounded to float16, of latents below about 4.
  expect_near(on_gpu(p, c.offset).at("out"), on_cpu(p).at("out"), c.dtype == kF32 ? 1e-4 : 0x1p-8);
}

TEST_P(Gpu, DsaBlockAttendsOnTensorCoresIn16HeadBlocks) {
  expect_attention({"one part", kBf16, 4, {16, 512, 100}});
  expect_attention({"one part, ragged", kF16, 4, {19, 80, 33, 80 + 64}});
  expect_attention({"three parts", kBf16, 3, {20, 512, 259}});
  expect_attention({"more parts than the merge has in flight", kF16, 2, {3, 16, 2400}});
}

TEST_P(Gpu, DsaBlockAttendsOnTensorCoresInWideBlocks) {
  expect_attention({"one part", kF16, 48, {50, 48, 70}});
  expect_attention({"three parts", kBf16, 16, {50, 512, 259}});
  expect_attention({"several parts to a block, of several tiles", kF16, 20, {65, 16, 2100}});
  expect_attention({"a list that takes more than 48 KiB", kBf16, 256, {17, 16, 900}});
}

TEST_P(Gpu, DsaBlockAttendsWithoutTensorCores) {
  expect_attention({"float32", kF32, 4, {2, 1024, 70}});
  expect_attention({"an odd width", kF16, 4, {3, 33, 70, 33 + 64}});
  expect_attention({"entries with scales", kBf16, 4, {2, 512, 140, 656}});
  expect_attention({"unaligned", kBf16, 4, {2, 64, 140}, 1});
}

TEST_P(Gpu, DsaBlockMultipliesEachHeadExactly) {
  // Up to 16 tokens take the skinny kernel, and more the tiled one.
  for (const Dims& shape : {Dims{1, 3, 48, 256}, Dims{16, 2, 21, 520}, Dims{5, 3, 7, 13},
                            Dims{17, 3, 40, 64}, Dims{130, 2, 131, 37}}) {
    for (const auto& [dtype, out_dtype, offset] :
         {std::tuple{kBf16, kBf16, 0}, {kF16, kF32, 1}, {kF32, kF32, 0}}) {
      SCOPED_TRACE(Message() << name_of(dtype) << " " << shape[0]);
      expect_exact_out(head_linear_problem(dtype, out_dtype, shape), offset);
    }
  }
}

/// Its keys are split in two parts.
constexpr LayerShape kSplitLayer = {
    .rank = 600, .latent = 128, .value_width = 32, .selection = {160, 4, true}};
/// The same for Hopper's own attention. Both have an out_proj that is large enough to be
/// prefetched.
constexpr LayerShape kWideLayer = {.latent = 32, .heads = 33, .selection = {160, 4, true}};
Batch long_drafts() { return Batch(2, 13, 16).add(1, 201, 4).add(0, -1).add(0, 130, 2); }

void expect_layer(const Batch& batch, const LayerShape& shape, int offset = 0) {
  LayerCheck(batch, shape, on_gpu(layer_problem(batch, shape), offset)).run();
}

TEST_P(Gpu, DsaBlockLayerFollowsItsFormulas) {
  for (const DType dtype : kActivationDTypes) {
    SCOPED_TRACE(name_of(dtype));
    expect_layer(mixed_batch(), {.dtype = dtype});
  }
  expect_layer(decoding({47, -1, 2, 20}), {.dtype = kF16, .selection = {8, 2, false}}, 1);
  expect_layer(long_drafts(), kSplitLayer);
  expect_layer(long_drafts(), kWideLayer);
}

TEST_P(Gpu, DsaBlockLayerTakesALongCallInChunks) {
  // Padding fills most of the first chunk, which keeps the sanitizers quick.
  Batch batch(1, 3, 8);
  while (batch.count() < dsa::Layer::kChunkTokens - 18) batch.add(0, -1);
  expect_layer(batch.add(0, 0, 24), {.dtype = kF16});
}

TEST_P(Gpu, DsaBlockGivesUpTo16TokensTheBitsTheyGetAlone) {
  // Together they take blocks of more heads than alone.
  for (const Problem& p :
       {attention_problem(one_long(16, 600), kBf16, {50, 32, 600}),
        layer_problem(long_drafts(), kSplitLayer), layer_problem(long_drafts(), kWideLayer)}) {
    expect_same_bytes(one_by_one(p), on_gpu(p));
  }
}

TEST_P(Gpu, DsaBlockGivesLostTokensNanAndStoresNothingOfThem) {
  constexpr std::int64_t kTokens = 11, kFar = std::int64_t{1} << 32;
  Batch padded(kTokens, 6, 8);
  padded.dtype = DType::kInt64;
  for (std::int64_t t = 0; t < kTokens; ++t) padded.add(t, padded.capacity() - 1);
  Batch lost = padded;
  std::fill(padded.positions.begin() + 1, padded.positions.end() - 1, -1);
  lost.positions[1] = lost.capacity(), lost.positions[2] = kFar + 3;
  lost.positions[3] = std::numeric_limits<std::int64_t>::max() - 1;
  lost.seq_ids[4] = -1, lost.seq_ids[5] = kTokens, lost.seq_ids[6] = kFar;
  for (const auto& [sequence, page] : {std::pair{7, lost.pages()}, {8, -1}, {9, kFar}}) {
    std::fill_n(lost.table.begin() + sequence * lost.pages_each, lost.pages_each, page);
  }

  const std::function<Problem(const Batch&)> problems[] = {
      [](const Batch& b) { return write_problem(b, kBf16, 16, 4); },
      [](const Batch& b) { return scores_problem(b, kBf16, 33, 16); },
      [](const Batch& b) { return scores_problem(b, kF32, 2, 16); },
      [](const Batch& b) {
        return attention_problem(b, kBf16, {3, 32, 40});
      },
      [](const Batch& b) {
        return attention_problem(b, kF16, {3, 32, 140});
      },
      [](const Batch& b) {
        return attention_problem(b, kF16, {33, 32, 140});
      },
      [](const Batch& b) {
        return attention_problem(b, kF32, {3, 32, 40});
      },
      [](const Batch& b) { return layer_problem(b, {}); }};
  int number = 0;
  for (const auto& problem_of : problems) {
    SCOPED_TRACE(Message() << "case " << number++);
    Problem p = problem_of(lost);
    const Tensors actual = on_gpu(p);
    EXPECT_NE(take_fault(), "no error");
    p.tensors.at("positions") = padded.with({}).at("positions");
    const Tensors expected = on_gpu(p);
    for (const auto& [name, tensor] : expected) {
      if (name == "positions" || name == "out") continue;
      EXPECT_TRUE(actual.at(name).bytes() == tensor.bytes()) << name;
    }
    if (!actual.contains("out")) continue;
    const HostTensor& out = actual.at("out");
    const std::int64_t each = out.view().numel() / kTokens;
    for (std::int64_t i = 0; i < kTokens * each; ++i) {
      const bool is_lost = padded.positions[i / each] < 0;
      ASSERT_TRUE(is_lost ? std::isnan(out[i]) : out[i] == expected.at("out")[i])
          << "token " << i / each << " has " << out[i];
    }
  }

  const auto select = [](const Integers& positions) {
    return select_problem(small_integers(kF32, {3, 10}, 1), positions, {8, 4, true});
  };
  EXPECT_EQ(on_gpu(select({43, 42, kFar + 20})).at("out").bytes(),
            on_cpu(select({-1, 42, -1})).at("out").bytes());
  EXPECT_TRUE(take_fault().starts_with("select_tokens: positions must be below 43"));
}

/// Short sequences leave most of the scores, and some parts of the keys, with nothing to hold.
TEST_P(Gpu, DsaBlockReadsNoScratchThatItHasNotWritten) {
  const Batch batch = Batch(2, 13, 16).add(1, 201, 2).add(0, -1).add(0, 5);
  for (const Problem& p : {layer_problem(batch, kSplitLayer), layer_problem(batch, kWideLayer),
                           attention_problem(batch, kBf16, {3, 32, 300})}) {
    const Placed<DeviceTensor> placed(p);
    Views views = placed.views(0, std::ssize(batch.positions));
    const DeviceTensor scratch(p.scratch_bytes(views));
    views["scratch"] = scratch.view();
    p.call(views);
    EXPECT_EQ(placed.tensors.at("out").bytes(), on_gpu(p).at("out").bytes());
  }
}

TEST_P(Gpu, DsaBlockReadsNothingBeforeThePredecessorHasFinished) {
  const Batch batch = mixed_batch();
  int number = 0;
  for (const Problem& p :
       {write_problem(batch, kBf16, 16, 4), scores_problem(batch, kBf16, 3, 16),
        scores_problem(batch, kF32, 3, 16),
        select_problem(small_integers(kF32, {2, 50}, 1), {199, 5}, {8, 4, true}),
        select_problem(small_integers(kF32, {1, 1100}, 1), {4399}, {8, 4, true}),
        attention_problem(one_long(3, 40), kBf16, {3, 32, 40}),
        attention_problem(one_long(3, 140), kBf16, {3, 32, 140}),
        attention_problem(one_long(3, 140), kBf16, {33, 32, 140}),
        attention_problem(one_long(3, 40), kF32, {3, 32, 40}),
        head_linear_problem(kBf16, kBf16, {2, 3, 16, 256}),
        head_linear_problem(kBf16, kBf16, {17, 3, 16, 64}),
        head_linear_problem(kF32, kF32, {2, 3, 16, 64}),
        layer_problem(decoding({47, -1, 2, 20}), {}), layer_problem(long_drafts(), kWideLayer)}) {
    SCOPED_TRACE(Message() << "case " << number++);
    expect_late_values_are_used(p);
  }
}

}  // namespace
}  // namespace spotweld::testing
