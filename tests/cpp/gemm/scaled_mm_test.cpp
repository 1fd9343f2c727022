// The quantized matmuls through the C++ API. The Python suite holds them to their error bound; here
// ASan watches their accesses.
#include "gemm/scaled_mm.hpp"

#include <cmath>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "support/support.hpp"

namespace spotweld::testing {
namespace {

constexpr DType kFloat32 = DType::kFloat32;

/// Random values in a scheme, and what they decode to.
struct Factor {
  Factor(const Dims& shape, const Scheme& scheme, unsigned seed)
      : codes(shape, scheme), values(kFloat32, shape) {
    quantize(HostTensor::random(kFloat32, shape, seed).view(), {codes.view()});
    dequantize(codes.view(), values.view());
  }

  HostQuantized codes;
  HostTensor values;
};

/// Element `index` of `y` is within K + 4 roundings of the product of two rows of K.
void expect_product(const HostTensor& y, int index, const Factor& a, int a_row, const Factor& b,
                    int b_row, int k) {
  double sum = 0, magnitudes = 0;
  for (int j = 0; j < k; ++j) {
    const double product = a.values[a_row * k + j] * b.values[b_row * k + j];
    sum += product;
    magnitudes += std::abs(product);
  }
  ASSERT_NEAR(y[index], sum, (k + 4) * 0x1p-24 * magnitudes) << "element " << index;
}

std::vector<std::pair<Scheme, Scheme>> scheme_pairs() {
  std::vector<std::pair<Scheme, Scheme>> pairs = {
      {kFp8Group, kFp8Block}, {kMxfp8, kMxfp8}, {kNvfp4, kNvfp4}, {kFp8Row, kNvfp4}};
  for (const Scheme& scheme : kFp8Schemes) pairs.emplace_back(scheme, scheme);
  return pairs;
}

HostTensor indices(const std::vector<std::int32_t>& values) {
  return HostTensor::of(DType::kInt32, {std::ssize(values)}, values);
}

using ScaledMm = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, ScaledMm, EachIsa::all(), EachIsa::name);

TEST_P(ScaledMm, BothKernelsMultiplyEverySchemeAtRaggedSizes) {
  const std::tuple<int, int, int> sizes[] = {
      {1, 1, 1}, {3, 33, 0}, {5, 7, 256}, {2, 131, 129}, {131, 3, 75}};
  for (const auto& [a_scheme, b_scheme] : scheme_pairs()) {
    for (const auto& [m, n, k] : sizes) {
      const Factor a({m, k}, a_scheme, 1), b({n, k}, b_scheme, 2);
      const HostTensor fast(kFloat32, {m, n}), naive(kFloat32, {m, n});
      scaled_mm(a.codes.view(), b.codes.view(), {}, fast.view());
      naive_scaled_mm(a.codes.view(), b.codes.view(), naive.view(), nullptr);
      for (int i = 0; i < m * n; ++i) {
        expect_product(fast, i, a, i / n, b, i % n, k);
        expect_product(naive, i, a, i / n, b, i % n, k);
      }
    }
  }
}

TEST_P(ScaledMm, BothKernelsRouteGroups) {
  constexpr int kN = 35, kK = 139;
  const HostTensor offsets = indices({1, 3, 3, 4, 7}), ids = indices({2, 1, -1, 0});
  const int experts[] = {2, 2, -1, 0, 0, 0};  // Of rows 1 to 6.
  for (const auto& [a_scheme, b_scheme] : scheme_pairs()) {
    const Factor a({7, kK}, a_scheme, 1), b({3, kN, kK}, b_scheme, 2);
    for (const auto multiply : {grouped_scaled_mm, naive_grouped_scaled_mm}) {
      const HostTensor y(kFloat32, {7, kN});
      multiply(a.codes.view(), b.codes.view(), offsets.view(), ids.view(), y.view(), nullptr);
      for (int i = 0; i < kN; ++i) EXPECT_TRUE(std::isnan(y[i]));
      for (int i = kN; i < 7 * kN; ++i) {
        const int expert = experts[i / kN - 1];
        expect_product(y, i, a, i / kN, b, expert * kN + i % kN, expert < 0 ? 0 : kK);
      }
    }
  }
}

TEST_P(ScaledMm, QuantizesToTheBytesOfThePlainResult) {
  const Dims shape = {3, 161};
  const Factor a({3, 40}, kFp8Group, 1), b({161, 40}, kFp8Block, 2);
  const HostTensor bias = HostTensor::random(DType::kFloat16, {161}, 3);
  const HostTensor residual = HostTensor::random(DType::kBFloat16, shape, 4);
  const Epilogue epilogue = {bias.view(), Activation::kSilu, residual.view()};
  for (const DType dtype : kActivationDTypes) {
    const HostTensor plain(dtype, shape), scratch(dtype, shape);
    scaled_mm(a.codes.view(), b.codes.view(), epilogue, plain.view());
    for (const Scheme& scheme : kFp8Schemes) {
      const HostQuantized expected(shape, scheme), actual(shape, scheme);
      quantize(plain.view(), {expected.view()});
      QuantizedOutput out = {actual.view()};
      if (scheme != kFp8Group) out.scratch = scratch.view();
      scaled_mm(a.codes.view(), b.codes.view(), epilogue, dtype, out);
      EXPECT_EQ(actual.data.bytes(), expected.data.bytes());
      EXPECT_EQ(actual.scale.bytes(), expected.scale.bytes());
    }
  }
}

TEST_P(ScaledMm, TakesNegativeStrides) {
  const auto upside_down = [](TensorView view) {
    view.data = static_cast<std::byte*>(view.data) +
                (view.shape[0] - 1) * view.strides[0] * size_of(view.dtype);
    view.strides[0] = -view.strides[0];
    return view;
  };
  const Factor a({19, 150}, kFp8Group, 1), b({35, 150}, kFp8Block, 2);
  const HostTensor expected(kFloat32, {19, 35}), actual(kFloat32, {19, 35});
  scaled_mm(a.codes.view(), b.codes.view(), {}, expected.view());
  scaled_mm({upside_down(a.codes.data.view()), upside_down(a.codes.scale.view()), kFp8Group},
            b.codes.view(), {}, upside_down(actual.view()));
  EXPECT_EQ(actual.bytes(), expected.bytes());
}

TEST(ScaledMmErrors, NameTheArgument) {
  const HostQuantized a({2, 8}, kFp8Group), b({3, 8}, kFp8Block), wide({3, 9}, kFp8Block);
  const HostQuantized batch({1, 2, 8}, kFp8Group), rows({2, 3}, kFp8Row), groups({2, 3}, kFp8Group);
  const HostTensor y(kFloat32, {2, 3});
  EXPECT_EQ(error_of([&] { scaled_mm(a.view(), wide.view(), {}, y.view()); }),
            "scaled_mm: b shape must be [N, 8] for a of shape [2, 8], got [3, 9]");
  EXPECT_EQ(error_of([&] { describe_scaled_mm_with(batch.view(), b.view(), {}, y.view()); }),
            "scaled_mm_with: a shape must be [M, K], got [1, 2, 8]");
  EXPECT_EQ(error_of([&] { describe_scaled_mm_with(a.view(), b.view(), {}, y.view()); }),
            "scaled_mm_with: out device must be a GPU, got cpu");
  EXPECT_EQ(error_of([&] { scaled_mm(a.view(), b.view(), {}, kFloat32, {rows.view()}); }),
            "scaled_mm: out.scratch must be given for all but dynamic E4M3 or E5M2 blocks of "
            "1 x 128, got none");
  EXPECT_EQ(error_of([&] { scaled_mm(a.view(), b.view(), {}, DType::kInt32, {groups.view()}); }),
            "scaled_mm: product dtype must be float32, float16 or bfloat16, got int32");
}

}  // namespace
}  // namespace spotweld::testing
