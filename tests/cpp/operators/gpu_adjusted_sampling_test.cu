// The general sampler's bounds and dependent launch. The Python suite tests its distribution.
#include <string>
#include <vector>

#include "operators/adjusted_problem.hpp"
#include "support/gpu_support.cuh"

namespace spotweld::testing {
namespace {

using GpuAdjusted = AdjustedProblem<DeviceTensor>;

GpuAdjusted adjusted_on_gpu(DType dtype, std::int64_t width, int offset, unsigned seed = 0) {
  return {dtype, width, seed, [&](const HostTensor& host) { return DeviceTensor(host, offset); }};
}

void check_at_two_alignments(DType dtype, int width) {
  SCOPED_TRACE(std::string(name_of(dtype)) + " " + std::to_string(width));
  const std::vector<Bytes> aligned = adjusted_on_gpu(dtype, width, 0).run();
  const std::vector<Bytes> expected = adjusted_on_cpu(dtype, width).run();
  for (int i = 0; i < GpuAdjusted::kExactResults; ++i) EXPECT_EQ(aligned[i], expected[i]) << i;
  EXPECT_EQ(adjusted_on_gpu(dtype, width, 3).run(), aligned);
}

TEST_P(Gpu, TheAdjustedSamplerStaysInsideItsBuffersAtAnyAlignment) {
  check_at_two_alignments(kBf16, 1);
  check_at_two_alignments(kF32, 7);
  check_at_two_alignments(kF16, 1001);
  check_at_two_alignments(kF32, 9000);
}

// The wider row does not fit in a cluster's smem, so it is adjusted again in every pass.
TEST_P(Gpu, TheAdjustedSamplerTakesWideRows) {
  check_at_two_alignments(kBf16, 50257);
  check_at_two_alignments(kBf16, 361000);
}

TEST_P(Gpu, TheAdjustedSamplerReadsNothingBeforeThePredecessorHasFinished) {
  for (const auto call : {&GpuAdjusted::draw, &GpuAdjusted::process, &GpuAdjusted::verify}) {
    const GpuAdjusted source = adjusted_on_gpu(kBf16, 3000, 0, 1);
    const GpuAdjusted late = adjusted_on_gpu(kBf16, 3000, 0);
    (source.*call)(), (late.*call)();
    EXPECT_NE(late.results(), source.results());
    LateCopies copies;
    copies.add(late.inputs, source.inputs);
    copies.launch();
    (late.*call)();
    EXPECT_EQ(late.results(), source.results());
  }
}

}  // namespace
}  // namespace spotweld::testing
