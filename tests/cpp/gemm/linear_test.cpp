// linear through the C++ API. The Python suite holds it to its error bound; here ASan watches its
// accesses.
#include "gemm/linear.hpp"

#include <cstdint>
#include <random>
#include <tuple>
#include <vector>

#include "support/support.hpp"

namespace spotweld::testing {
namespace {

/// Whole numbers from -3 to 3, whose products add up exactly in any order.
HostTensor whole_numbers(DType dtype, const Dims& shape, unsigned seed) {
  HostTensor tensor(dtype, shape);
  std::mt19937 engine(seed);
  for (std::int64_t i = 0; i < tensor.view().numel(); ++i) {
    tensor.set(i, static_cast<float>(engine() % 7) - 3);
  }
  return tensor;
}

using Linear = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, Linear, EachIsa::all(), EachIsa::name);

TEST_P(Linear, AppliesTheEpilogueInOrder) {
  const HostTensor x = HostTensor::of<float>(DType::kFloat32, {2}, {1, 2});
  const HostTensor weight = HostTensor::of<float>(DType::kFloat32, {2, 2}, {3, -2, 0, 1});
  const HostTensor bias = HostTensor::of<float>(DType::kFloat32, {2}, {2, -4});
  const HostTensor y = HostTensor::of<float>(DType::kFloat32, {2}, {1, -1});
  linear(x.view(), weight.view(), {bias.view(), Activation::kGelu, y.view()}, y.view());
  EXPECT_NEAR(y[0], 0.8413447 + 1, 1e-6);
  EXPECT_NEAR(y[1], -0.0455003 - 1, 1e-6);
}

TEST_P(Linear, BothKernelsAreExactOnWholeNumbersAtRaggedSizes) {
  const std::tuple<int, int, int> sizes[] = {{1, 1, 1},    {3, 33, 0},   {5, 7, 545},
                                             {13, 35, 64}, {16, 3, 150}, {131, 37, 131}};
  for (const DType dtype : kActivationDTypes) {
    for (const auto& [m, n, k] : sizes) {
      const HostTensor x = whole_numbers(dtype, {m, k}, 1);
      const HostTensor weight = whole_numbers(dtype, {n, k}, 2);
      HostTensor expected(DType::kFloat32, {m, n});
      for (int i = 0; i < m * n; ++i) {
        double sum = 0;
        for (int j = 0; j < k; ++j) sum += x[i / n * k + j] * weight[i % n * k + j];
        expected.set(i, static_cast<float>(sum));
      }
      for (const FewRows few_rows : {FewRows::kSkinny, FewRows::kTiled}) {
        const HostTensor y(DType::kFloat32, {m, n});
        linear_as("linear", few_rows, x.view(), weight.view(), {}, y.view(), nullptr);
        EXPECT_EQ(y.bytes(), expected.bytes()) << m << " x " << n << " x " << k;
      }
    }
  }
}

TEST_P(Linear, TakesNegativeStrides) {
  constexpr int kN = 35, kK = 70;
  const auto reversed = [](const HostTensor& tensor, int axis) {
    TensorView view = tensor.view();
    view.data = static_cast<float*>(view.data) + (view.shape[axis] - 1) * view.strides[axis];
    view.strides[axis] = -view.strides[axis];
    return view;
  };
  const HostTensor weight = whole_numbers(DType::kFloat32, {kN, kK}, 2);
  for (const int m : {3, 19}) {
    const HostTensor x = whole_numbers(DType::kFloat32, {m, kK}, 1);
    const std::vector<HostTensor> y(4, HostTensor(DType::kFloat32, {m, kN}));
    linear(x.view(), weight.view(), {}, y[0].view());
    linear(reversed(x, 0), weight.view(), {}, reversed(y[1], 0));
    linear(x.view(), reversed(weight, 0), {}, reversed(y[2], 1));
    linear(reversed(x, 1), reversed(weight, 1), {}, y[3].view());
    for (int i = 1; i < 4; ++i) EXPECT_EQ(y[i].bytes(), y[0].bytes()) << m << " rows, call " << i;
  }
}

TEST(LinearErrors, NameTheArgument) {
  const HostTensor x(DType::kBFloat16, {2, 8});
  const HostTensor weight(DType::kBFloat16, {3, 8});
  const HostTensor y(DType::kBFloat16, {2, 3});
  const Epilogue unknown = {.activation = Activation{7}};
  EXPECT_EQ(error_of([&] { linear(x.view(), y.view(), {}, y.view()); }),
            "linear: weight shape must be [N, 8] for x of shape [2, 8], got [2, 3]");
  EXPECT_EQ(error_of([&] { linear(x.view(), weight.view(), unknown, y.view()); }),
            "linear: activation must be kNone, kGelu, kTanhGelu or kSilu, got 7");
}

}  // namespace
}  // namespace spotweld::testing
