// The quantized matmul kernels' bounds, every tiling, and dependent launch. The codes are small
// and the scales are powers of two, so sums are exact in any order, and the CPU's bytes are right.
#include "gemm/gated_scaled_kernels.hpp"
#include "gemm/gpu_gemm_support.cuh"
#include "gemm/scaled_kernels.cuh"
#include "gemm/scaled_mm.hpp"
#include "gemm/sm80/launch.cuh"
#include "quant/formats/fp8_blocks.hpp"

namespace spotweld::testing {
namespace {

using FactorSchemes = std::pair<Scheme, Scheme>;
constexpr FactorSchemes kBlocks{kFp8Group, kFp8Block}, kRows{kFp8Row, kFp8Row};

/// Each element is one of the codes, which are as wide as the dtype.
HostTensor drawn(DType dtype, const Dims& shape, const std::vector<std::uint32_t>& codes,
                 unsigned seed) {
  HostTensor tensor(dtype, shape);
  std::minstd_rand engine(seed);
  for (std::size_t at = 0; at < tensor.bytes().size(); at += size_of(dtype)) {
    std::memcpy(static_cast<char*>(tensor.view().data) + at, &codes[engine() % codes.size()],
                size_of(dtype));
  }
  return tensor;
}

std::vector<std::uint32_t> one_and_two(DType dtype) {
  if (dtype == DType::kFloat32) return {bits_of(1), bits_of(2)};
  if (dtype == DType::kFloat16) return {encode_f16(1), encode_f16(2)};
  if (dtype == DType::kBFloat16) return {encode_bf16(1), encode_bf16(2)};
  if (dtype == DType::kFloat8E8M0) return {127, 128};
  return {0x38, 0x40};
}

struct ScaledProblem {
  GemmShape shape;
  FactorSchemes schemes = kBlocks;
  DType dtype = DType::kBFloat16;
  bool quantizes = false;
  /// If given, the matmul is grouped and has no epilogue.
  std::vector<std::int32_t> offsets = {}, expert_ids = {};
  int offset = 0;  ///< Of each tensor in its allocation.
  unsigned seed = 0;
};

class ScaledMatmul {
 public:
  static constexpr int kExperts = 3;

  explicit ScaledMatmul(const ScaledProblem& problem) : p_(problem) {
    const auto [m, n, k] = p_.shape;
    std::vector<HostTensor> host;
    const auto seed = [&] { return 8 * p_.seed + host.size() + 1; };
    for (const auto& [dims, scheme] :
         {std::pair{Dims{m, k}, p_.schemes.first},
          {is_grouped() ? Dims{kExperts, n, k} : Dims{n, k}, p_.schemes.second}}) {
      host.push_back(drawn(scheme.dtype, data_shape(dims, scheme),
                           {0x00, 0x38, 0x40, 0x44, 0xB8, 0xC0, 0xC4}, seed()));
      host.push_back(drawn(scheme.scale_dtype, scale_shape(dims, scheme),
                           one_and_two(scheme.scale_dtype), seed()));
    }
    if (is_grouped()) {
      for (const auto& values : {p_.offsets, p_.expert_ids}) {
        host.push_back(HostTensor::of(DType::kInt32, {std::ssize(values)}, values));
      }
    } else {
      host.push_back(whole_numbers(p_.dtype, {n}, seed()));
      host.push_back(whole_numbers(p_.dtype, {m, n}, seed()));
    }
    host.push_back(HostTensor::of<float>(DType::kFloat32, {1}, {1}));  // NVFP4's global scale.
    expected_.emplace_back(p_.quantizes ? kFp8Group.dtype : p_.dtype, Dims{m, n});
    if (p_.quantizes) expected_.emplace_back(DType::kFloat32, scale_shape({m, n}, kFp8Group));
    for (const HostTensor& tensor : host) inputs.emplace_back(tensor, p_.offset);
    for (const HostTensor& tensor : expected_) outputs_.emplace_back(tensor, p_.offset);
    call(host, expected_);
  }

  void run() const { call(inputs, outputs_); }

  void run_naively() const {
    const auto [a, b] = factors(inputs);
    naive_grouped_scaled_mm(a, b, inputs[4].view(), inputs[5].view(), outputs_[0].view(), nullptr);
  }

  void run(const gemm::Tiling& tiling, const gpu::Queue& queue) const {
    for (const DeviceTensor& out : outputs_) check(cudaMemset(out.view().data, 0xFF, out.size()));
    auto [a, b] = factors(inputs);
    if (is_grouped()) b.data = first_of(b.data), b.scale = first_of(b.scale);
    const DeviceTensor plain(HostTensor(p_.dtype, {p_.shape.m, p_.shape.n}));
    ScaledParams p =
        *describe_scaled_mm_with(a, b, is_grouped() ? Epilogue() : epilogue(inputs), plain.view());
    p.epilogue.out = matrix_of(outputs_[0]);
    if (is_grouped()) {
      p.groups = {matrix_of(inputs[4]).first, matrix_of(inputs[5]).first,
                  static_cast<int>(p_.expert_ids.size()), kExperts};
      p.b.expert_code_bytes = inputs[2].size() / kExperts;
      p.b.expert_scale_bytes = inputs[3].size() / kExperts;
    }
    if (!p_.quantizes) return gemm::scaled_sm90(p, gemm::DefaultOutput{p.epilogue}, tiling, queue);
    const GroupQuantization rule{matrix_of(outputs_[1]),
                                 Fp8Blocks(kFp8Group, plain.view().shape).rule, false, p_.dtype};
    gemm::scaled_sm90(p, gemm::Fp8GroupOutput{p.epilogue, rule}, tiling, queue);
  }

  bool agrees_with(const ScaledMatmul& other) const {
    return std::ranges::equal(outputs_, other.expected_, {}, &DeviceTensor::bytes,
                              &HostTensor::bytes);
  }
  bool is_right() const { return agrees_with(*this); }
  const GemmShape& shape() const { return p_.shape; }
  gemm::Problem problem() const {
    return gemm::Problem::of(p_.shape, {}, p_.schemes.second.block_rows == 1);
  }

  std::pair<QuantizedView, QuantizedView> factors(const auto& t) const {
    const auto factor = [&](int first, const Scheme& scheme) {
      QuantizedView q{t[first].view(), t[first + 1].view(), scheme};
      if (scheme == kNvfp4) q.global_scale = t[6].view();
      return q;
    };
    return {factor(0, p_.schemes.first), factor(2, p_.schemes.second)};
  }

  std::vector<DeviceTensor> inputs;

 private:
  bool is_grouped() const { return !p_.offsets.empty(); }

  static TensorView first_of(const TensorView& stack) {
    return TensorView::contiguous(stack.data, stack.dtype, stack.device,
                                  {stack.shape[1], stack.shape[2]});
  }

  static Epilogue epilogue(const auto& t) { return {.bias = t[4].view(), .residual = t[5].view()}; }

  void call(const auto& t, const auto& out) const {
    const auto [a, b] = factors(t);
    if (is_grouped()) return grouped_scaled_mm(a, b, t[4].view(), t[5].view(), out[0].view());
    if (!p_.quantizes) return scaled_mm(a, b, epilogue(t), out[0].view());
    scaled_mm(a, b, epilogue(t), p_.dtype, {{out[0].view(), out[1].view(), kFp8Group}});
  }

  ScaledProblem p_;
  std::vector<HostTensor> expected_;
  std::vector<DeviceTensor> outputs_;
};

/// Rows 0 and 1 and the last two are in no group.
ScaledProblem grouped(FactorSchemes schemes, DType dtype, std::int64_t k) {
  return {{430, 264, k}, schemes, dtype, false, {2, 5, 5, 140, 159, 420, 428}, {2, 0, 1, -1, 0, 2}};
}

TEST_P(Gpu, ScaledMmStaysInsideItsBuffersAtAnyAlignment) {
  for (const GemmShape shape : {GemmShape{1, 1, 1},
                                {1, 24, 1168},
                                {16, 137, 261},
                                {7, 3304, 144},
                                {5, 1301, 528},
                                {13, 1301, 528},
                                {17, 8, 16},
                                {33, 40, 2064},
                                {131, 137, 144},
                                {130, 136, 77}}) {
    for (const FactorSchemes& schemes : {kBlocks, kRows}) {
      for (const int offset : {0, 3}) {
        for (const bool quantizes : {false, true}) {
          const ScaledMatmul matmul({shape,
                                     schemes,
                                     kActivationDTypes[(shape.m + offset / 2) % 3],
                                     quantizes,
                                     {},
                                     {},
                                     offset});
          matmul.run();
          EXPECT_TRUE(matmul.is_right()) << describe(shape) << " " << schemes.second.block_rows
                                         << " " << offset << " " << quantizes;
        }
      }
    }
  }
}

TEST_P(Gpu, ScaledMmTakesEveryScheme) {
  std::vector<FactorSchemes> pairs = {{kMxfp8, kMxfp8}, {kNvfp4, kNvfp4}, {kFp8Row, kNvfp4}};
  for (const Scheme& scheme : kFp8Schemes) pairs.emplace_back(scheme, scheme);
  for (const FactorSchemes& schemes : pairs) {
    for (const GemmShape shape : {GemmShape{3, 9, 74}, {131, 133, 272}}) {
      const ScaledMatmul matmul({shape, schemes, DType::kFloat32});
      matmul.run();
      EXPECT_TRUE(matmul.is_right()) << "pair " << &schemes - pairs.data() << describe(shape);
    }
  }
}

/// A warp of the portable kernel has 32 columns, which may or may not share their scale.
TEST_P(Gpu, ScaledMmTakesWeightBlocksOfAnyHeight) {
  for (const std::int64_t height : {16, 32, 48, 96}) {
    const Scheme blocks{DType::kFloat8E4M3, height, 128, DType::kFloat32};
    for (const GemmShape shape : {GemmShape{9, 1301, 272}, {131, 203, 272}}) {
      const ScaledMatmul matmul({shape, {kFp8Group, blocks}, DType::kFloat32});
      matmul.run();
      EXPECT_TRUE(matmul.is_right()) << height << " " << describe(shape);
    }
  }
}

TEST_P(Gpu, GroupedScaledMmWritesOnlyItsGroups) {
  for (const ScaledProblem& problem :
       {grouped(kBlocks, DType::kBFloat16, 272), grouped(kRows, DType::kFloat32, 144),
        grouped(kBlocks, DType::kFloat16, 75), grouped({kNvfp4, kNvfp4}, DType::kFloat32, 48)}) {
    const ScaledMatmul fast(problem), naive(problem);
    fast.run();
    naive.run_naively();
    EXPECT_TRUE(fast.is_right()) << describe(problem.shape);
    EXPECT_TRUE(naive.is_right()) << describe(problem.shape);
  }
}

TEST_P(Gpu, GroupedScaledMmSearchesManyGroups) {
  ScaledProblem problem{{300, 24, 32}, kBlocks, DType::kBFloat16};
  for (int i = 0; i <= 290; ++i) problem.offsets.push_back(i / 2 * 2);
  for (int i = 0; i < 290; ++i) problem.expert_ids.push_back(i % 7 % 4 - 1);
  const ScaledMatmul matmul(problem);
  matmul.run();
  EXPECT_TRUE(matmul.is_right());
}

TEST_P(Gpu, BadGroupsReachOutsideNoBuffer) {
  const ScaledProblem good = grouped(kBlocks, DType::kBFloat16, 272);
  const ScaledMatmul matmul(good);
  const auto route = [&](const std::vector<std::int32_t>& offsets, const auto& ids) {
    for (const auto& [tensor, values] : {std::pair{4, offsets}, {5, ids}}) {
      const DeviceTensor& target = matmul.inputs[tensor];
      check(cudaMemcpy(target.view().data, values.data(), target.size(), cudaMemcpyHostToDevice));
    }
    matmul.run();
    return take_fault();
  };
  EXPECT_NE(route({428, 2, 428, 2, 428, 100, 3}, std::vector{3, 0, -2, 1 << 30, 1, -(1 << 30)}),
            "no error");
  EXPECT_EQ(route(good.offsets, good.expert_ids), "no error");
  EXPECT_TRUE(matmul.is_right());
  EXPECT_NE(route({-(1 << 30), 1 << 30, -1, 431, 0, 1 << 30, 430}, good.expert_ids), "no error");
}

TEST_P(Gpu, EveryScaledTilingGivesTheSameProduct) {
  const gpu::Queue queue(Device::cuda(), nullptr);
  if (!queue.has_wgmma()) GTEST_SKIP() << "this path has one tile";
  for (const auto& [schemes, dtype, quantizes] : {std::tuple{kBlocks, DType::kBFloat16, false},
                                                  {kRows, DType::kFloat32, false},
                                                  {kBlocks, DType::kFloat16, true}}) {
    const ScaledMatmul large({{393, 520, 528}, schemes, dtype, quantizes});
    const ScaledMatmul small({{137, 136, 1040}, schemes, dtype, quantizes});
    const ScaledMatmul whole_groups({{393, 384, 272}, schemes, dtype, quantizes});
    const ScaledProblem groups = grouped(schemes, dtype, 272);
    const ScaledMatmul routed(groups);
    using Candidates = std::span<const gemm::Candidate>;
    const auto all = quantizes ? Candidates(gemm::kWideCandidates) : gemm::kScaledCandidates;
    for (const gemm::Candidate& candidate : all) {
      SCOPED_TRACE(::testing::Message()
                   << "candidate " << &candidate - all.data() << " " << name_of(dtype));
      int runs = 0;
      for (const auto& [matmul, hardware] :
           {std::pair{&large, kCrowded}, std::pair{&whole_groups, kCrowded},
            std::pair{&small, gemm::Hardware::of(queue)}}) {
        const bool stages_groups = quantizes && matmul != &whole_groups;
        if (stages_groups && &candidate == &all.back()) continue;
        for (const gemm::Tiling& tiling : some_tilings(candidate, matmul->problem(), hardware)) {
          matmul->run(tiling, queue);
          ++runs;
          EXPECT_TRUE(matmul->is_right()) << describe(matmul->shape()) << " " << tiling.tile_rows;
        }
      }
      EXPECT_GT(runs, 0);
    }
    // Every kind of output can split K, and also more ways than the reduction loads at once.
    for (const int splits : {3, 7}) {
      const int tile = quantizes ? all[1].tile : index_of(gemm::scaled({64, 64}));
      small.run(
          gemm::tilings_of({tile, {.splits = splits}}, small.problem(), gemm::Hardware::of(queue))
              .at(0),
          queue);
      EXPECT_TRUE(small.is_right()) << splits << " splits " << name_of(dtype);
    }
    if (quantizes) continue;
    for (const gemm::Candidate& candidate : gemm::kGroupedCandidates) {
      routed.run(gemm::make_grouped_tiling(candidate, routed.problem(), groups.expert_ids.size(),
                                           kCrowded),
                 queue);
      EXPECT_TRUE(routed.is_right()) << "grouped, tile " << candidate.tile;
    }
  }
}

TEST_P(Gpu, GatedScaledMmGivesTheBytesOfTwoKernels) {
  const gpu::Queue queue(Device::cuda(), nullptr);
  if (!queue.has_wgmma()) GTEST_SKIP() << "this path has no gated kernel";
  constexpr DType kDType = DType::kBFloat16;
  constexpr GemmShape kShape{393, 2 * 384, 400};
  const Dims shape = {kShape.m, kShape.n / 2};
  for (const auto& [schemes, hardware] :
       {std::pair{kBlocks, kCrowded}, {kRows, kCrowded}, {kBlocks, gemm::Hardware::of(queue)}}) {
    const ScaledMatmul matmul({kShape, schemes});
    const auto [a, b] = matmul.factors(matmul.inputs);
    const DeviceTensor product(HostTensor(kDType, {kShape.m, kShape.n}));
    scaled_mm(a, b, {}, product.view());
    ScaledParams p = *describe_scaled_mm_with(a, b, {}, product.view());
    for (const gemm::Candidate& candidate : gemm::kGatedScaledCandidates) {
      const gemm::Tiling tiling = gemm::tilings_of(candidate, matmul.problem(), hardware).at(0);
      const HostTensor values(kDType, shape), codes(kFp8Group.dtype, shape);
      const HostTensor scales(DType::kFloat32, scale_shape(shape, kFp8Group));
      const DeviceTensor plain[] = {DeviceTensor(values), DeviceTensor(values)};
      swiglu(product.view(), -1, plain[0].view());
      p.epilogue.out = matrix_of(plain[1]), p.quantization = {};
      gemm::gated_scaled_sm90(p, Activation::kSilu, kDType, tiling, queue);
      EXPECT_TRUE(plain[0].bytes() == plain[1].bytes());

      const DeviceTensor data[] = {DeviceTensor(codes), DeviceTensor(codes)};
      const DeviceTensor scale[] = {DeviceTensor(scales), DeviceTensor(scales)};
      quantize(plain[0].view(), {{data[0].view(), scale[0].view(), kFp8Group}});
      p.epilogue.out = matrix_of(data[1]);
      p.quantization = {matrix_of(scale[1]), Fp8Blocks(kFp8Group, shape).rule, false, kDType};
      gemm::gated_scaled_sm90(p, Activation::kSilu, kDType, tiling, queue);
      EXPECT_TRUE(data[0].bytes() == data[1].bytes() && scale[0].bytes() == scale[1].bytes());
    }
  }
}

/// The first of a series of growing, ragged shapes for which this GPU takes `tiles[index]`.
std::optional<GemmShape> shape_that_takes(std::span<const gemm::sm80::TileConfig> tiles, int index,
                                          int groups, const gpu::Queue& queue) {
  using namespace gemm::sm80;
  for (GemmShape shape{19, 136, 784}; shape.m < 4096; shape.m += 32, shape.n += 32) {
    if (choose_tile(tiles, Operands::kE4m3, model_of(queue), shape, 1, groups) == index)
      return shape;
  }
  return std::nullopt;
}

TEST_P(Gpu, EveryPortableE4m3TileGivesTheSameProduct) {
  using namespace gemm::sm80;
  const gpu::Queue queue(Device::cuda(), nullptr);
  if (queue.has_wgmma()) GTEST_SKIP() << "this path has other tiles";
  for (const auto& [schemes, quantizes, groups] :
       {std::tuple{kBlocks, false, 0}, {kRows, false, 2}, {kBlocks, true, 0}}) {
    const auto tiles = quantizes ? std::span<const TileConfig>(kWideE4m3Tiles) : kE4m3Tiles;
    for (int tile = 0; tile < std::ssize(tiles); ++tile) {
      const std::optional<GemmShape> shape = shape_that_takes(tiles, tile, groups, queue);
      ASSERT_TRUE(shape) << "tile " << tile << " " << quantizes << " " << groups;
      ScaledProblem problem{*shape, schemes, DType::kBFloat16, quantizes};
      if (groups > 0) {
        const auto rows = static_cast<std::int32_t>(shape->m);
        problem.offsets = {1, rows / 3, rows - 1};
        problem.expert_ids = {2, 1};
      }
      const ScaledMatmul matmul(problem);
      matmul.run();
      EXPECT_TRUE(matmul.is_right()) << describe(*shape) << " " << quantizes << " " << groups;
    }
  }
}

TEST_P(Gpu, ScaledMmReadsNothingBeforeThePredecessorHasFinished) {
  for (ScaledProblem problem : {ScaledProblem{{3, 40, 272}},
                                {{3, 40, 272}, kRows, DType::kFloat32, true},
                                {{40, 32, 2048}},
                                {{130, 136, 64}, kRows},
                                grouped(kBlocks, DType::kBFloat16, 144)}) {
    const ScaledMatmul late(problem);
    problem.seed = 1;
    std::ranges::reverse(problem.expert_ids);
    const ScaledMatmul source(problem);
    source.run();  // This loads the kernel.
    LateCopies copies;
    copies.add(late.inputs, source.inputs);
    copies.launch();
    late.run();
    EXPECT_TRUE(late.agrees_with(source)) << describe(problem.shape);
  }
}

}  // namespace
}  // namespace spotweld::testing
