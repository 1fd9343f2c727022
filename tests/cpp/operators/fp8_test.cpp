#include <cmath>

#include "support/support.hpp"

namespace spotweld::testing {
namespace {

using Fp8 = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, Fp8, EachIsa::all(), EachIsa::name);

TEST_P(Fp8, EachGroupHasItsOwnScale) {
  const auto x = HostTensor::of<float>(DType::kFloat32, {5}, {896, -2, 0, 0, -7});
  const HostQuantized q({5}, {DType::kFloat8E4M3, 1, 2, DType::kFloat32});
  quantize(x.view(), {q.view()});
  EXPECT_EQ(q.data.bytes(), (Bytes{0x7E, 0xB8, 0, 0, 0xFE}));
  EXPECT_EQ(q.scale[0], 2);
  EXPECT_EQ(q.scale[1], 1e-10F / 448);
  EXPECT_EQ(q.scale[2], 1.0 / 64);
}

TEST_P(Fp8, EverySchemeDecodesToWithinHalfAStep) {
  for (const Scheme& scheme : kFp8Schemes) {
    for (const DType dtype : kActivationDTypes) {
      for (const int width : {1, 33, 256, 4500}) {
        const Dims shape{2, width < 1000 ? 129 : 3, width};
        const HostTensor x = HostTensor::random(dtype, shape, 1);
        const HostTensor decoded(DType::kFloat32, shape);
        const HostQuantized q(shape, scheme);
        quantize(x.view(), {q.view()});
        dequantize(q.view(), decoded.view());
        const double half_step = scheme.dtype == DType::kFloat8E5M2 ? 1.0 / 8 : 1.0 / 16;
        for (int i = 0; i < x.view().numel(); ++i) {
          ASSERT_NEAR(decoded[i], x[i], half_step * std::abs(x[i]) + 2e-5);
        }
      }
    }
  }
}

TEST_P(Fp8, AFusedOutputHasTheBytesOfQuantizingAfterwards) {
  const Dims shape{3, 4500};
  const HostTensor x = HostTensor::random(DType::kBFloat16, shape, 1);
  const HostTensor weight = HostTensor::random(DType::kBFloat16, {4500}, 2);
  const HostTensor y(DType::kBFloat16, shape);
  rmsnorm(x.view(), weight.view(), 1e-6F, 0, y.view());
  for (const Scheme& scheme : kFp8Schemes) {
    const HostQuantized after(shape, scheme);
    quantize(y.view(), {after.view()});
    for (const bool is_static : {false, true}) {
      const HostQuantized fused(shape, scheme);
      const HostTensor scratch(DType::kBFloat16, shape);
      QuantizedOutput out{fused.view()};
      if (is_static) out.static_scale = after.scale.view();
      if (!is_static && scheme.block_rows != 1) out.scratch = scratch.view();
      rmsnorm(x.view(), weight.view(), 1e-6F, 0, out);
      EXPECT_EQ(fused.data.bytes(), after.data.bytes());
      EXPECT_EQ(fused.scale.bytes(), after.scale.bytes());
    }
  }
}

TEST(Fnuz, MendsCodesAndDoublesScales) {
  const auto codes = HostTensor::of(DType::kFloat8E4M3, {4}, Bytes{0x80, 0x7F, 0xFF, 0xFE});
  const auto scale = HostTensor::of<float>(DType::kFloat32, {1}, {3});
  const HostQuantized out({4}, {DType::kFloat8E4M3Fnuz, 0, 0, DType::kFloat32});
  to_e4m3fnuz({codes.view(), scale.view(), kFp8Tensor}, out.view());
  EXPECT_EQ(out.data.bytes(), (Bytes{0, 0x80, 0x80, 0xFE}));
  EXPECT_EQ(out.scale[0], 6);
}

TEST(Fp8Shapes, RoundUp) {
  EXPECT_EQ(scale_shape({2, 129, 257}, kFp8Tensor), (Dims{1, 1, 1}));
  EXPECT_EQ(scale_shape({2, 129, 257}, kFp8Row), (Dims{2, 129, 1}));
  EXPECT_EQ(scale_shape({2, 129, 257}, kFp8Group), (Dims{2, 129, 3}));
  EXPECT_EQ(scale_shape({2, 129, 257}, kFp8Block), (Dims{2, 2, 3}));
}

TEST(Fp8Errors, DynamicScalesAcrossRowsNeedScratch) {
  const HostTensor x = HostTensor::random(DType::kFloat32, {2, 8}, 1);
  const HostQuantized q({2, 8}, kFp8Tensor);
  const auto error_with = [&](const std::optional<TensorView>& scratch) {
    const QuantizedOutput out{.tensor = q.view(), .scratch = scratch};
    return error_of([&] { gelu(x.view(), GeluForm::kExact, out); });
  };
  EXPECT_EQ(error_with({}),
            "gelu: out.scratch must be given for dynamic scales that span rows, got none");
  EXPECT_EQ(error_with(HostTensor(DType::kFloat32, {1, 8}).view()),
            "gelu: out.scratch shape must be [2, 8], got [1, 8]");
}

}  // namespace
}  // namespace spotweld::testing
