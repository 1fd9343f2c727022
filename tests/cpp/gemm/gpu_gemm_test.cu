// The matmul kernels' bounds, every tiling, and dependent launch. The operands are small whole
// numbers, whose sums are exact in any order, so the CPU's bytes are the right ones.
#include <set>

#include "gemm/gpu_gemm_support.cuh"
#include "gemm/linear_kernels.hpp"

namespace spotweld::testing {
namespace {

/// x @ weight^T + bias + residual.
struct Matmul {
  Matmul(GemmShape size, DType dtype, DType out_dtype, int offset = 0, unsigned seed = 0)
      : shape(size),
        expected(out_dtype, {size.m, size.n}),
        blank(expected, offset),
        out(expected, offset) {
    std::vector<HostTensor> host;
    for (const Dims& dims : {Dims{size.m, size.k}, {size.n, size.k}, {size.n}, {size.m, size.n}}) {
      host.push_back(whole_numbers(dtype, dims, 4 * seed + host.size() + 1));
      inputs.emplace_back(host.back(), offset);
    }
    call(host, expected.view());
  }

  template <class Tensors>
  static void call(const Tensors& t, const TensorView& result) {
    linear(t[0].view(), t[1].view(), {.bias = t[2].view(), .residual = t[3].view()}, result);
  }

  void run() const { call(inputs, out.view()); }

  void run(const gemm::Tiling& tiling, const gpu::Queue& queue) const {
    check(cudaMemcpy(out.view().data, blank.view().data, out.size(), cudaMemcpyDeviceToDevice));
    gemm::linear_sm90({shape,
                       matrix_of(inputs[0]),
                       matrix_of(inputs[1]),
                       {matrix_of(inputs[2]).first, {}, matrix_of(inputs[3]), matrix_of(out)}},
                      tiling, queue);
  }

  GemmShape shape;
  HostTensor expected;
  std::vector<DeviceTensor> inputs;
  DeviceTensor blank, out;
};

TEST_P(Gpu, LinearStaysInsideItsBuffersAtAnyAlignment) {
  for (const GemmShape shape : {GemmShape{1, 1, 1},
                                {1, 24, 1160},
                                {16, 37, 261},
                                {7, 3304, 136},
                                {13, 1301, 264},
                                {17, 8, 8},
                                {33, 40, 1160},
                                {131, 137, 72},
                                {130, 136, 77}}) {
    for (const DType dtype : kActivationDTypes) {
      for (const int offset : {0, 3}) {
        const Matmul matmul(shape, dtype, dtype == DType::kFloat16 ? DType::kFloat32 : dtype,
                            offset);
        matmul.run();
        EXPECT_TRUE(matmul.out.bytes() == matmul.expected.bytes())
            << describe(shape) << " " << name_of(dtype) << " " << offset;
      }
    }
  }
}

TEST_P(Gpu, EveryTilingGivesTheSameProduct) {
  const gpu::Queue queue(Device::cuda(), nullptr);
  if (!queue.has_wgmma()) GTEST_SKIP() << "this path has one tile";
  const GemmShape shape{393, 328, 392};
  for (const auto& [dtype, out_dtype] : {std::pair{DType::kBFloat16, DType::kBFloat16},
                                         std::pair{DType::kFloat16, DType::kFloat32}}) {
    const Matmul large(shape, dtype, out_dtype), small({137, 72, 648}, dtype, out_dtype);
    for (const gemm::Candidate& candidate : gemm::kCandidates) {
      int runs = 0;
      for (const auto& [matmul, hardware] :
           {std::pair{&large, kCrowded}, std::pair{&small, gemm::Hardware::of(queue)}}) {
        for (const gemm::Tiling& tiling :
             some_tilings(candidate, gemm::Problem::of(matmul->shape, {}), hardware)) {
          matmul->run(tiling, queue);
          ++runs;
          EXPECT_TRUE(matmul->out.bytes() == matmul->expected.bytes())
              << "candidate " << &candidate - gemm::kCandidates << " " << describe(matmul->shape)
              << " rows " << tiling.tile_rows;
        }
      }
      EXPECT_GT(runs, 0);
    }
  }
}

/// Each height has its own mainloop, and the TMA epilogue has a loop for each of these epilogues.
TEST_P(Gpu, EveryTransposedHeightGivesTheSameProduct) {
  const gpu::Queue queue(Device::cuda(), nullptr);
  if (!queue.has_wgmma()) GTEST_SKIP() << "this path has no transposed tile";
  constexpr DType kDType = DType::kBFloat16;
  constexpr std::int64_t kN = 264, kK = 72;
  const DeviceTensor weight(whole_numbers(kDType, {kN, kK}, 1));
  const DeviceTensor bias(whole_numbers(kDType, {kN}, 2));
  std::set<int> seen;
  for (const gemm::Candidate& candidate : gemm::kCandidates) {
    const gemm::Tile& tile = gemm::kTiles[candidate.tile];
    if (!tile.transposed || !seen.insert(candidate.tile).second) continue;
    for (int rows = tile.min_width(); rows <= tile.rows; rows += 8) {
      const GemmShape shape{2 * rows - 3, kN, kK};
      const DeviceTensor x(whole_numbers(kDType, {shape.m, kK}, rows));
      const DeviceTensor residual(whole_numbers(kDType, {shape.m, kN}, 3));
      const HostTensor blank(kDType, {shape.m, kN});
      const DeviceTensor out(blank), expected(blank);
      const auto run = [&](int index, int tile_rows, const DeviceTensor& result) {
        EpilogueParams epilogue{.out = matrix_of(result)};
        const int terms = rows / 8 % 3;
        if (terms > 0)
          epilogue.bias = matrix_of(bias).first, epilogue.residual = matrix_of(residual);
        if (terms > 1) epilogue.activation = Activation::kSilu;
        const auto all =
            gemm::tilings_of({index, {}}, gemm::Problem::of(shape, epilogue), kCrowded);
        const auto tiling = std::ranges::find(all, tile_rows, &gemm::Tiling::tile_rows);
        ASSERT_NE(tiling, all.end());
        gemm::linear_sm90({shape, matrix_of(x), matrix_of(weight), epilogue}, *tiling, queue);
      };
      run(gemm::index_of({64, 64}), 64, expected);
      run(candidate.tile, rows, out);
      EXPECT_TRUE(out.bytes() == expected.bytes()) << "tile " << candidate.tile << " rows " << rows;
    }
  }
}

TEST_P(Gpu, EveryGatedTilingGivesTheBytesOfTwoKernels) {
  const gpu::Queue queue(Device::cuda(), nullptr);
  if (!queue.has_wgmma()) GTEST_SKIP() << "this path has no gated kernel";
  constexpr DType kDType = DType::kBFloat16;
  // TMA can store the first output, but not the second.
  for (const auto& [shape, hardware] :
       {std::pair{GemmShape{393, 2 * 168, 392}, kCrowded},
        std::pair{GemmShape{137, 2 * 37, 648}, gemm::Hardware::of(queue)}}) {
    const DeviceTensor x(whole_numbers(kDType, {shape.m, shape.k}, 1));
    const DeviceTensor weight(whole_numbers(kDType, {shape.n, shape.k}, 2));
    const HostTensor blank(kDType, {shape.m, shape.n / 2});
    const DeviceTensor product(HostTensor(kDType, {shape.m, shape.n})), expected(blank);
    linear(x.view(), weight.view(), {}, product.view());
    swiglu(product.view(), -1, expected.view());
    for (const gemm::Candidate& candidate : gemm::kGatedCandidates) {
      const auto tilings = some_tilings(candidate, gemm::Problem::of(shape, {}), hardware);
      EXPECT_FALSE(tilings.empty());
      for (const gemm::Tiling& tiling : tilings) {
        const DeviceTensor out(blank);
        gemm::gated_linear_sm90(
            {shape, matrix_of(x), matrix_of(weight), {{}, {}, {}, matrix_of(out)}},
            Activation::kSilu, tiling, queue);
        EXPECT_TRUE(out.bytes() == expected.bytes())
            << "candidate " << &candidate - gemm::kGatedCandidates << " " << describe(shape);
      }
    }
  }
}

TEST_P(Gpu, LinearReadsNothingBeforeThePredecessorHasFinished) {
  for (const GemmShape shape : {GemmShape{3, 40, 264}, {40, 32, 1024}, {130, 136, 64}}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      const Matmul source(shape, dtype, dtype, 0, 1), late(shape, dtype, dtype);
      source.run();  // This loads the kernel.
      LateCopies copies;
      copies.add(late.inputs, source.inputs);
      copies.launch();
      late.run();
      EXPECT_TRUE(late.out.bytes() == source.expected.bytes()) << describe(shape);
    }
  }
}

}  // namespace
}  // namespace spotweld::testing
