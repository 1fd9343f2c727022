#include <cmath>

#include "dsa/latent_problem.hpp"

namespace spotweld::testing {
namespace {

using Latent = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, Latent, EachIsa::all(), EachIsa::name);

TEST_P(Latent, ARoundTripIsWithinHalfACodeOfTheNorm) {
  for (const DType dtype : kActivationDTypes) {
    for (const int width : {1, 33, 128, 512, 1001}) {
      for (const std::int64_t entry : entry_sizes(width)) {
        const LatentProblem<HostTensor> p(dtype, width, entry, on_host);
        p.run();
        const HostTensor& kv = p.inputs[0];
        const std::int64_t out_width = p.out.view().shape[1];
        double squares = 0;
        for (int i = 0; i < width; ++i) squares += kv[i] * kv[i];
        for (int i = 0; i < out_width; ++i) {
          const double exact = i < width
                                   ? kv[i] / std::sqrt(squares / width + 1e-5) * p.inputs[2][i]
                                   : p.inputs[1][i - width];
          // Half a step of E4M3 and then of bfloat16, or half a subnormal step under the scale.
          const double bound = std::abs(exact) * (0x1p-4 + 0x1p-8) + 0.03 * 0x1p-10;
          ASSERT_NEAR(p.out[i], exact, bound) << width << " " << entry << " " << i;
          ASSERT_EQ(p.out[out_width + i], 0);
        }
      }
    }
  }
}

TEST(LatentGather, RefusesAnOutputOfAnotherShape) {
  const LatentProblem<HostTensor> p(DType::kBFloat16, 512, 576, on_host);
  const HostTensor out(DType::kBFloat16, {5, 513});
  EXPECT_EQ(
      error_of([&] { dsa::latent_gather(p.cache_view(), p.inputs[3].view(), 512, out.view()); }),
      "latent_gather: out shape must be [5, 512], got [5, 513]");
}

}  // namespace
}  // namespace spotweld::testing
