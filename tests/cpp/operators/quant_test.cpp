#include <algorithm>
#include <cmath>

#include "quant/formats/scale_tiles.hpp"
#include "support/support.hpp"

namespace spotweld::testing {
namespace {

using Quant = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, Quant, EachIsa::all(), EachIsa::name);

TEST_P(Quant, Nvfp4TiesGoToEven) {
  HostTensor x(DType::kBFloat16, {16});
  int index = 0;
  for (const double value :
       {0.0, .5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -.25, -.75, -1.25, -1.75, -2.5, -3.5, -5.0, -6.0}) {
    x.set(index++, static_cast<float>(value));
  }
  const HostQuantized q({16}, kNvfp4);
  quantize(x.view(), {q.view()});
  EXPECT_EQ(q.scale.bytes()[0], 0x38);
  EXPECT_EQ(q.data.bytes(), (Bytes{0x10, 0x32, 0x54, 0x76, 0xA8, 0xCA, 0xEC, 0xFE}));
}

TEST_P(Quant, DecodedValuesQuantizeToTheSameValues) {
  for (const Scheme& scheme : {kMxfp8, kNvfp4}) {
    for (const DType dtype : kActivationDTypes) {
      for (const int width : {1, 15, 33, 160}) {
        const Dims shape{2, 129, width};
        const HostTensor x = HostTensor::random(dtype, shape, 1);
        const HostTensor decoded(DType::kFloat32, shape);
        const HostQuantized q(shape, scheme);
        const HostQuantized again(shape, scheme);
        quantize(x.view(), {q.view()});
        dequantize(q.view(), decoded.view());
        quantize(decoded.view(), {again.view(), q.scale.view()});
        EXPECT_EQ(again.data.bytes(), q.data.bytes());
        EXPECT_EQ(again.scale.bytes(), q.scale.bytes());
        EXPECT_EQ(std::count(q.scale.bytes().begin(), q.scale.bytes().end(), 0xFF), 0);
        // No value is above 6 here, so no step is above 2 for E2M1, or 1/2 for E4M3.
        for (int i = 0; i < 2 * 129 * width; ++i)
          ASSERT_NEAR(decoded[i], x[i], scheme == kNvfp4 ? 1 : 0.25);
      }
    }
  }
}

TEST_P(Quant, TheGlobalScaleComesFromTheLargestFiniteMagnitude) {
  const auto x = HostTensor::of<float>(DType::kFloat32, {2, 2}, {1, NAN, -21, INFINITY});
  const HostTensor global_scale(DType::kFloat32, {1});
  derive_global_scale(x.view(), global_scale.view());
  EXPECT_EQ(global_scale[0], 128);
}

TEST(QuantErrors, Nvfp4NeedsAGlobalScale) {
  const HostQuantized q({16}, kNvfp4);
  const HostTensor x = HostTensor::random(DType::kFloat32, {16}, 1);
  EXPECT_EQ(error_of([&] {
              quantize(x.view(), {{q.data.view(), q.scale.view(), kNvfp4}});
            }),
            "quantize: global_scale must be given for NVFP4, as 2688 over the largest magnitude, "
            "got none");
  EXPECT_EQ(error_of([&] {
              dequantize({q.data.view(), q.scale.view(), kNvfp4}, x.view());
            }),
            "dequantize: q.global_scale must be given for NVFP4, as 2688 over the largest "
            "magnitude, got none");
}

TEST(ScaleTiles, PlacesAScale) {
  const ScaleTiles tiles{.rows = 200, .blocks = 192};
  EXPECT_EQ(tiles.row_offset(161) + ScaleTiles::block_offset(5), 25109);
}

TEST(QuantShapes, RoundUp) {
  EXPECT_EQ(data_shape({2, 129, 81}, kNvfp4), (Dims{2, 129, 41}));
  EXPECT_EQ(scale_shape({2, 129, 81}, kNvfp4), (Dims{2, 2, 2, 32, 4, 4}));
  EXPECT_EQ(scale_shape({3072}, kMxfp8), (Dims{1, 24, 32, 4, 4}));
}

TEST(QuantErrors, AnUnknownSchemeIsDescribed) {
  EXPECT_EQ(error_of([] {
              scale_shape({8}, {DType::kFloat8E4M3, 1, 7, DType::kInt32});
            }),
            "scale_shape: scheme.scale_dtype must be float32, bfloat16, float16 or "
            "float8_e8m0fnu, got int32");
}

}  // namespace
}  // namespace spotweld::testing
