#include "dsa/kernel_table/kernel_table.hpp"

#include <cstdio>
#include <cstdlib>
#include <string>
#include <type_traits>

#include "dsa/kernel_table_checks.hpp"

namespace spotweld::testing {
namespace {

static_assert(std::is_trivially_copyable_v<DsaLayerKernels>);

constexpr Device kCpu = Device::cpu();

TEST(KernelTable, ProductsAreRight) { check_products<HostTensor>(kCpu); }
TEST(KernelTable, GemmKeepsTheBitsOfFewRows) { check_few_rows_of_gemm<HostTensor>(kCpu); }

TEST(KernelTable, UpTo16RowsGetTheBitsOfGemv) { check_batches_of_rows<HostTensor>(kCpu); }
TEST(KernelTable, DenseMmFallsBackToTheTileKernel) { check_dense_mm<HostTensor>(kCpu); }
TEST(KernelTable, NormsAreTheOperators) { check_norm_and_latent_write<HostTensor>(kCpu); }
TEST(KernelTable, CopiesWorkOnOtherThreads) { check_other_threads<HostTensor>(kCpu); }

/// A letter for each call that dense_mm_bf16 or its FP32 form makes, as bits may agree by chance.
std::string calls_for(Size m, const std::string& present, bool f32) {
  static std::string calls;
  calls.clear();
  DsaLayerKernels spies;
  spies.gemm = {[](auto...) { calls += 'T'; }, kCpu};
  spies.gemm_f32 = {[](auto...) { calls += 't'; }, kCpu};
  if (present.find('V') != std::string::npos) spies.gemv = {[](auto...) { calls += 'V'; }, kCpu};
  if (present.find('v') != std::string::npos) {
    spies.gemv_f32 = {[](auto...) { calls += 'v'; }, kCpu};
  }
  if (present.find('B') != std::string::npos) {
    spies.gemv_batchm = {[](auto...) { calls += 'B'; }, kCpu};
  }
  if (f32) {
    spies.dense_mm_bf16_f32out(nullptr, nullptr, nullptr, m, 0, 0);
  } else {
    spies.dense_mm_bf16(nullptr, nullptr, nullptr, m, 0, 0);
  }
  return calls;
}

TEST(KernelTable, DenseMmPicksByRowsAndByWhatIsNotNull) {
  const auto routes = [](const std::string& present, bool f32) {
    std::string all;
    for (const Size m : {1, 2, 16, 17}) all += calls_for(m, present, f32) + " ";
    return all;
  };
  EXPECT_EQ(routes("VvB", false), "V B B T ");
  EXPECT_EQ(routes("Vv", false), "V T T T ");
  EXPECT_EQ(routes("vB", false), "T B B T ");
  EXPECT_EQ(routes("VvB", true), "v vv " + std::string(16, 'v') + " t ");
  EXPECT_EQ(routes("VB", true), "t t t t ");
}

TEST(KernelTableDeathTest, MissingGemvBatchmWarnsOnce) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, in which nothing has warned.
  const auto run = [] {
    for (const Size m : {1, 2, 3}) {
      std::fprintf(stderr, "[%u]", m);
      calls_for(m, "V", false);
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(0),
              "\\[1]\\[2]spotweld: dense_mm_bf16 has no gemv_batchm[^\n]*\n\\[3]$");
}

TEST(KernelTable, OnlyAMissingRequiredKernelFailsResolve) {
  const auto error_without = [](auto member) -> std::string {
    auto found = DsaLayerKernels::resolve(kCpu);
    found.*member = {};
    try {
      dsa::require_kernels(found, kCpu);
    } catch (const DeviceError& error) {
      return error.what();
    }
    return "no error";
  };
  const std::string lacks = "resolve: cpu lacks the required kernel ";
  EXPECT_EQ(error_without(&DsaLayerKernels::gemm), lacks + "gemm");
  EXPECT_EQ(error_without(&DsaLayerKernels::gemm_f32), lacks + "gemm_f32");
  EXPECT_EQ(error_without(&DsaLayerKernels::gemv), lacks + "gemv");
  EXPECT_EQ(error_without(&DsaLayerKernels::rms_norm), lacks + "rms_norm");
  EXPECT_EQ(error_without(&DsaLayerKernels::latent_write), lacks + "latent_write");
  EXPECT_EQ(error_without(&DsaLayerKernels::gemv_f32), "no error");
  EXPECT_EQ(error_without(&DsaLayerKernels::gemv_batchm), "no error");
  EXPECT_THROW(DsaLayerKernels::resolve(Device::cuda(999)), DeviceError);
}

TEST(KernelTable, BadCallsThrowAndWriteNothing) {
  const auto kernels = DsaLayerKernels::resolve(kCpu);
  const HostTensor memory(DType::kFloat32, {64});
  auto* const at = static_cast<float*>(memory.view().data);
  const std::int64_t slot = 2;
  EXPECT_EQ(error_of([&] { DsaLayerKernels{}.dense_mm_bf16(at, at, at + 32, 1, 2, 2); }),
            "KernelHandle: it must be resolved, got null");
  EXPECT_EQ(error_of([&] { kernels.gemv(at, nullptr, at + 32, 2, 2); }),
            "gemv: weight data must be allocated, got null");
  // Only the second row of the output is on the weight.
  EXPECT_EQ(error_of([&] { kernels.dense_mm_bf16_f32out(at, at + 34, at + 32, 2, 2, 2); }),
            "dense_mm_bf16_f32out: out memory must be apart from weight, got an overlap");
  EXPECT_EQ(error_of([&] { kernels.latent_write(at, at, at + 32, &slot, 1, 2, 4, 0, 1); }),
            "latent_write: slots must be below 2, got 2");
  EXPECT_EQ(error_of([&] { kernels.latent_write(at, at, at + 32, &slot, 1, 3, 4, 0, 0); }),
            "latent_write: inv_scale must be finite and above 0, got 0");
  EXPECT_EQ(memory.bytes(), Bytes(256, 0xFF));
}

}  // namespace
}  // namespace spotweld::testing
