#include <gtest/gtest.h>

#include "info/version.hpp"
#include "spotweld/spotweld.hpp"

namespace spotweld {

TEST(Abi, PrivateHeadersRefuseAnotherRelease) {
  EXPECT_NO_THROW(require_library_version("scaled_mm_with", build_info().version));
  EXPECT_THROW(require_library_version("scaled_mm_with", "0.3.0"), std::runtime_error);
}

// Programs have these sizes compiled in, so only a new major version may change one.
// abi_symbols.txt does the same for the functions.
static_assert(sizeof(Device) == 8);
static_assert(sizeof(Dims) == 136);
static_assert(sizeof(TensorView) == 296);
static_assert(sizeof(BuildInfo) == 64);
static_assert(sizeof(Scheme) == 48);
static_assert(sizeof(QuantizedView) == 944);
static_assert(sizeof(QuantizedOutput) == 1552);
static_assert(sizeof(Output) == 1560);
static_assert(sizeof(ResidualSum) == 1512);
static_assert(sizeof(Modulation) == 1824);
static_assert(sizeof(Epilogue) == 616);
static_assert(sizeof(LinearScaling) == 8);
static_assert(sizeof(Llama3Scaling) == 32);
static_assert(sizeof(YarnScaling) == 56);
static_assert(sizeof(RopeScaling) == 64);
static_assert(sizeof(QueriesAndKeys) == 592);
static_assert(sizeof(Rotation) == 904);
static_assert(sizeof(QkNorm) == 600);
static_assert(sizeof(RandomKey) == 608);
static_assert(sizeof(SamplingOptions) == 1216);
static_assert(sizeof(SampleInfo) == 888);
static_assert(sizeof(DsaLayerKernels) == 112);
static_assert(sizeof(dsa::LatentCache) == 600);
static_assert(sizeof(dsa::Latents) == 600);
static_assert(sizeof(dsa::Tokens) == 896);
static_assert(sizeof(dsa::IndexCache) == 592);
static_assert(sizeof(dsa::KeyWeights) == 896);
static_assert(sizeof(dsa::Selection) == 24);
static_assert(sizeof(dsa::LayerWeights) == 2992);
static_assert(sizeof(dsa::LayerCache) == 1192);
static_assert(sizeof(dsa::Layer) == 2992);

}  // namespace spotweld
