// Every tile of the portable 16-bit matmul, and the E4M3 MMA. The operands are small whole numbers,
// whose sums are exact in any order, so the CPU's bytes are the right ones.
#include "gemm/gpu_gemm_support.cuh"
#include "gemm/sm80/launch.cuh"
#include "gpu/mma_e4m3.cuh"

namespace spotweld::testing {
namespace {

struct PortableProblem {
  GemmShape shape;
  DType dtype, out_dtype;
  bool has_epilogue;
  int offset = 0;  ///< Of each tensor in its allocation.
};

void expect_every_tile_right(const PortableProblem& problem, const gpu::Queue& queue) {
  const auto [m, n, k] = problem.shape;
  std::vector<HostTensor> host;
  std::vector<DeviceTensor> inputs;
  for (const Dims& dims : {Dims{m, k}, {n, k}, {n}, {m, n}}) {
    host.push_back(whole_numbers(problem.dtype, dims, host.size() + 1));
    inputs.emplace_back(host.back(), problem.offset);
  }
  Epilogue epilogue;
  LinearParams p{problem.shape, matrix_of(inputs[0]), matrix_of(inputs[1])};
  if (problem.has_epilogue) {
    epilogue = {.bias = host[2].view(), .residual = host[3].view()};
    p.epilogue = {.bias = matrix_of(inputs[2]).first, .residual = matrix_of(inputs[3])};
  }
  const HostTensor blank(problem.out_dtype, {m, n}), expected(problem.out_dtype, {m, n});
  linear(host[0].view(), host[1].view(), epilogue, expected.view());

  for (int tile = 0; tile < std::ssize(gemm::sm80::kLinearTiles); ++tile) {
    const DeviceTensor out(blank, problem.offset);
    p.epilogue.out = matrix_of(out);
    gemm::sm80::linear_in_tile({p}, tile, queue);
    EXPECT_TRUE(out.bytes() == expected.bytes())
        << "tile " << tile << " " << describe(problem.shape) << " " << name_of(problem.dtype);
  }
}

TEST_P(Gpu, EveryPortableTileGivesTheSameProduct) {
  constexpr DType kBf16 = DType::kBFloat16, kF16 = DType::kFloat16;
  const gpu::Queue queue(Device::cuda(), nullptr);
  // The rows end in either half of an MMA, and K is both shorter and longer than every pipeline.
  for (const PortableProblem& problem : {PortableProblem{{130, 264, 1160}, kBf16, kBf16, false},
                                         {{139, 328, 1024}, kF16, kF16, true},
                                         {{259, 128, 64}, kBf16, kBf16, true},
                                         {{70, 136, 200}, kF16, DType::kFloat32, true},
                                         {{35, 137, 205}, kBf16, kBf16, true, 3}}) {
    expect_every_tile_right(problem, queue);
  }
}

/// A warp multiplies 16 x 32 codes by 8 x 32, twice over, so that the sum's input counts too.
__global__ void multiply_e4m3(const std::uint32_t* a, const std::uint32_t* b, float* out) {
  const unsigned row = threadIdx.x / 4, word = threadIdx.x % 4, at = 8 * row + word;
  float acc[4] = {};
  for (int i = 0; i < 2; ++i) {
    const uint4 rows{a[at], a[at + 64], a[at + 4], a[at + 68]};
#if __CUDA_ARCH__ >= 890
    gpu::mma_e4m3_native(acc, rows, {b[at], b[at + 4]});
#else
    gpu::mma_e4m3(acc, rows, {b[at], b[at + 4]});
#endif
  }
  for (int i = 0; i < 4; ++i) out[(row + i / 2 * 8) * 8 + 2 * word + i % 2] = acc[i];
}

// Hopper's matmuls never use the instruction, but it can run Ada's use of it.
TEST_P(Gpu, TheE4m3MmaTakesTheFragmentsOfThe16BitOne) {
  constexpr std::uint8_t kCodes[] = {0x00, 0x38, 0x40, 0x44, 0xB8, 0xC0, 0xC4};
  constexpr float kValues[] = {0, 1, 2, 3, -1, -2, -3};
  std::minstd_rand engine(1);
  std::vector<std::uint8_t> codes;
  std::vector<float> values, sums(16 * 8);
  for (int i = 0; i < (16 + 8) * 32; ++i) {
    const std::size_t drawn = engine() % std::size(kCodes);
    codes.push_back(kCodes[drawn]);
    values.push_back(kValues[drawn]);
  }
  for (int i = 0; i < 16 * 8; ++i) {
    for (int k = 0; k < 32; ++k)
      sums[i] += 2 * values[i / 8 * 32 + k] * values[(16 + i % 8) * 32 + k];
  }
  const DeviceTensor operands(HostTensor::of(DType::kUInt8, {16 + 8, 32}, codes));
  const DeviceTensor out(HostTensor(DType::kFloat32, {16, 8}));
  const auto* words = static_cast<const std::uint32_t*>(operands.view().data);
  multiply_e4m3<<<1, gpu::kWarpSize>>>(words, words + 16 * 8, static_cast<float*>(out.view().data));
  EXPECT_TRUE(out.bytes() == HostTensor::of(DType::kFloat32, {16, 8}, sums).bytes());
}

}  // namespace
}  // namespace spotweld::testing
