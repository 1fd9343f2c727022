#include <cmath>
#include <vector>

#include "gpu/runtime/queue.hpp"
#include "support/support.hpp"

namespace spotweld::testing {
namespace {

double half_unit(DType dtype) {
  return dtype == DType::kFloat32 ? 0x1p-24 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
}

/// Three rows, with the gate and the scale shared by all of them.
struct NormProblem {
  NormProblem(DType type, std::int64_t columns) : dtype(type), width(columns) {}

  DType dtype;
  std::int64_t width;
  Dims shape{3, width};
  HostTensor x = HostTensor::random(dtype, shape, 1);
  HostTensor residual = HostTensor::random(dtype, shape, 2);
  HostTensor gate = HostTensor::random(dtype, {1, width}, 3);
  HostTensor scale = HostTensor::random(DType::kFloat32, {width}, 4);
  HostTensor shift = HostTensor::random(dtype, shape, 5);

  ResidualSum sum() const {
    return {.x = x.view(), .residual = residual.view(), .gate = gate.view()};
  }

  void run(const std::optional<TensorView>& r, const Output& y) const {
    modulated_layernorm(sum(), {.scale = scale.view(), .shift = shift.view()}, 1e-6F, r, y);
  }

  void expect_row(std::int64_t row, const HostTensor& r, const HostTensor& y) const {
    const std::int64_t first = row * width;
    const auto exact = [&](std::int64_t i) { return residual[first + i] + x[first + i] * gate[i]; };
    double mean = 0;
    double variance = 0;
    const auto count = static_cast<double>(width);
    for (int i = 0; i < width; ++i) mean += exact(i) / count;
    for (int i = 0; i < width; ++i) variance += std::pow(exact(i) - mean, 2) / count;
    for (int i = 0; i < width; ++i) {
      const double n = (exact(i) - mean) / std::sqrt(variance + 1e-6);
      const double expected = n * (1 + scale[i]) + shift[first + i];
      const double fp32_error = 16 * 0x1p-24 * (1 + std::abs(n)) * (1 + std::abs(scale[i]));
      ASSERT_NEAR(r[first + i], exact(i),
                  std::abs(exact(i)) * (half_unit(dtype) + 0x1p-24) + 0x1p-25);
      ASSERT_NEAR(y[first + i], expected, std::abs(expected) * half_unit(dtype) + fp32_error);
    }
  }
};

using Norm = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, Norm, EachIsa::all(), EachIsa::name);

TEST_P(Norm, MatchesDoublePrecision) {
  for (const DType dtype : kActivationDTypes) {
    for (const int width : {1, 7, 32, 33, 3072, 8191, 20001}) {
      SCOPED_TRACE(std::string(name_of(dtype)) + " " + std::to_string(width));
      const NormProblem problem(dtype, width);
      const HostTensor r(dtype, problem.shape);
      const HostTensor y(dtype, problem.shape);
      problem.run(r.view(), y.view());
      for (int row = 0; row < 3; ++row) problem.expect_row(row, r, y);

      const HostTensor alone(dtype, problem.shape);
      gated_residual(problem.sum(), alone.view());
      EXPECT_EQ(alone.bytes(), r.bytes());

      problem.run(problem.x.view(), problem.residual.view());
      EXPECT_EQ(problem.x.bytes(), r.bytes());
      EXPECT_EQ(problem.residual.bytes(), y.bytes());
    }
  }
}

TEST_P(Norm, FusedQuantizationIsExact) {
  for (const Scheme& scheme : {kMxfp8, kNvfp4}) {
    for (const int width : {1, 17, 80, 3072}) {
      const NormProblem problem(DType::kBFloat16, width);
      const HostTensor y(problem.dtype, problem.shape);
      const HostQuantized fused(problem.shape, scheme);
      const HostQuantized apart(problem.shape, scheme);
      problem.run({}, y.view());
      problem.run({}, QuantizedOutput{fused.view()});
      quantize(y.view(), {apart.view()});
      EXPECT_EQ(fused.data.bytes(), apart.data.bytes());
      EXPECT_EQ(fused.scale.bytes(), apart.scale.bytes());
    }
  }
}

TEST_P(Norm, TakesNegativeStrides) {
  const HostTensor x = HostTensor::random(DType::kFloat32, {3, 40}, 1);
  HostTensor flipped(DType::kFloat32, {3, 40});
  for (int i = 0; i < 120; ++i) flipped.set(119 - i, static_cast<float>(x[i]));
  TensorView backwards = flipped.view();
  backwards.data = static_cast<float*>(backwards.data) + 119;
  backwards.strides = {-40, -1};

  const HostTensor expected(DType::kFloat32, {3, 40});
  const HostTensor actual(DType::kFloat32, {3, 40});
  modulated_layernorm({x.view()}, {}, 1e-6F, {}, expected.view());
  modulated_layernorm({backwards}, {}, 1e-6F, {}, actual.view());
  EXPECT_EQ(actual.bytes(), expected.bytes());
}

TEST(NormErrors, NameTheArgumentAndLeaveTheOutputAlone) {
  const HostTensor x = HostTensor::random(DType::kBFloat16, {2, 8}, 1);
  const HostTensor y(DType::kBFloat16, {2, 8});
  const auto error_with = [&](auto change) {
    TensorView bad = x.view();
    change(bad);
    return error_of([&] { modulated_layernorm({x.view(), bad}, {}, 0, {}, y.view()); });
  };
  EXPECT_EQ(error_with([](TensorView& t) { t.shape[0] = 1; }),
            "modulated_layernorm: residual shape must be [2, 8], got [1, 8]");
  EXPECT_EQ(error_with([](TensorView& t) { t.shape[0] = -2; }),
            "modulated_layernorm: residual shape must be free of negative sizes, got [-2, 8]");
  EXPECT_EQ(error_with([](TensorView& t) { t.dtype = DType::kFloat16; }),
            "modulated_layernorm: residual dtype must be bfloat16, got float16");
  EXPECT_EQ(error_with([](TensorView& t) { t.device = Device::cuda(1); }),
            "modulated_layernorm: residual device must be cpu, got cuda:1");
  EXPECT_EQ(error_with([](TensorView& t) { t.data = nullptr; }),
            "modulated_layernorm: residual data must be allocated, got null");
  EXPECT_EQ(error_with([](TensorView& t) { t.data = static_cast<char*>(t.data) + 1; }),
            "modulated_layernorm: residual data must be aligned to its element size, got a "
            "misaligned address");
  EXPECT_EQ(
      error_with([](TensorView& t) { t.strides = {1}; }),
      "modulated_layernorm: residual strides must be one for each dimension of [2, 8], got [1]");
  EXPECT_EQ(y.bytes(), HostTensor(DType::kBFloat16, {2, 8}).bytes());
}

TEST(NormErrors, AGateThatFitsBothTheBatchAndTheTokensIsAmbiguous) {
  const HostTensor x(DType::kFloat32, {2, 2, 8});
  const HostTensor gate(DType::kFloat32, {2, 8});
  EXPECT_EQ(error_of([&] {
              gated_residual({x.view(), {}, gate.view()}, x.view());
            }),
            "gated_residual: gate shape must be [2, 1, 8] to follow the batch or [1, 2, 8] not to, "
            "got [2, 8], which is ambiguous beside [2, 2, 8]");
}

TEST(NormErrors, ACpuOnlyBuildSaysSo) {
  if (gpu::kBuilt) GTEST_SKIP() << "this build has CUDA";
  const HostTensor host(DType::kFloat32, {8});
  TensorView x = host.view();
  x.device = Device::cuda();
  try {
    gated_residual({x}, x);
    FAIL() << "no error";
  } catch (const DeviceError& error) {
    EXPECT_NE(std::string(error.what()).find("this build is CPU-only"), std::string::npos);
  }
}

}  // namespace
}  // namespace spotweld::testing
