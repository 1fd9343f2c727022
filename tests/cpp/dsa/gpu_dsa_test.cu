// The latent cache's bounds and dependent launch, and the kernel table on a GPU.
#include "dsa/kernel_table_checks.hpp"
#include "dsa/latent_problem.hpp"
#include "support/gpu_support.cuh"

namespace spotweld::testing {
namespace {

using GpuLatents = LatentProblem<DeviceTensor>;

auto at_offset(int offset) {
  return [offset](const HostTensor& host) { return DeviceTensor(host, offset); };
}

TEST_P(Gpu, TheLatentCacheStaysInsideItsBuffersAtAnyAlignment) {
  for (const DType dtype : kActivationDTypes) {
    for (const int width : {1, 7, 128, 264, 512, 1001, 1152}) {
      for (const std::int64_t entry : entry_sizes(width)) {
        SCOPED_TRACE(::testing::Message() << name_of(dtype) << " " << width << " " << entry);
        const auto run = [&](int offset, bool normalizes) {
          return GpuLatents(dtype, width, entry, at_offset(offset)).run(normalizes);
        };
        const std::vector<Bytes> aligned = run(0, true);
        EXPECT_EQ(run(3, true), aligned);
        // With no norm, nothing depends on the order of a sum.
        const auto on_cpu = LatentProblem<HostTensor>(dtype, width, entry, on_host).run(false);
        for (const int offset : {0, 3}) {
          EXPECT_EQ(run(offset, false), on_cpu);
          const GpuLatents past(dtype, width, entry, at_offset(offset), 0, /*last_slot=*/6);
          past.write();
          EXPECT_TRUE(take_fault().starts_with("latent_write: slots must be below 6, got 6"));
          past.gather();
          EXPECT_TRUE(take_fault().starts_with("latent_gather: slots must be below 6, got 6"));
          EXPECT_EQ(past.cache.bytes(), aligned[0]);
        }
      }
    }
  }
}

TEST_P(Gpu, TheLatentCacheReadsNothingBeforeThePredecessorHasFinished) {
  for (const std::int64_t entry : entry_sizes(512)) {
    for (const int offset : {0, 1}) {
      const GpuLatents source(DType::kBFloat16, 512, entry, at_offset(offset), 1);
      const std::vector<Bytes> expected = source.run();  // This also loads the kernels.

      const GpuLatents written(DType::kBFloat16, 512, entry, at_offset(offset));
      LateCopies inputs;
      inputs.add(written.inputs, source.inputs);
      inputs.launch();
      EXPECT_EQ(written.run(), expected);

      const GpuLatents read(DType::kBFloat16, 512, entry, at_offset(offset));
      LateCopies inputs_and_cache;
      inputs_and_cache.add(read.inputs, source.inputs);
      inputs_and_cache.add({read.cache}, {source.cache});
      inputs_and_cache.launch();
      read.gather();
      EXPECT_EQ(read.out.bytes(), expected[1]);
    }
  }
}

constexpr Device kGpu = Device::cuda();

TEST_P(Gpu, TheTablesProductsAreRight) { check_products<DeviceTensor>(kGpu); }
TEST_P(Gpu, TheTablesGemmKeepsTheBitsOfFewRows) { check_few_rows_of_gemm<DeviceTensor>(kGpu); }

TEST_P(Gpu, TheTableGivesUpTo16RowsTheBitsOfGemv) { check_batches_of_rows<DeviceTensor>(kGpu); }
TEST_P(Gpu, TheTableFallsBackToTheTileKernel) { check_dense_mm<DeviceTensor>(kGpu); }
TEST_P(Gpu, TheTablesNormsAreTheOperators) { check_norm_and_latent_write<DeviceTensor>(kGpu); }
TEST_P(Gpu, CopiesOfTheTableWorkOnOtherThreads) { check_other_threads<DeviceTensor>(kGpu); }

}  // namespace
}  // namespace spotweld::testing
