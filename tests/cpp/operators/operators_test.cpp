// The core operators through the C++ API, on values worked out by hand. The Python suite holds them
// to their error bounds; here ASan watches their accesses.
#include <cmath>
#include <vector>

#include "support/support.hpp"

namespace spotweld::testing {
namespace {

HostTensor floats(const Dims& shape, const std::vector<float>& values) {
  return HostTensor::of(DType::kFloat32, shape, values);
}

void expect_values(const HostTensor& tensor, const std::vector<double>& expected) {
  ASSERT_EQ(tensor.view().numel(), expected.size());
  for (int i = 0; i < std::ssize(expected); ++i) EXPECT_NEAR(tensor[i], expected[i], 1e-6) << i;
}

using Operators = EachIsa;
INSTANTIATE_TEST_SUITE_P(Cpu, Operators, EachIsa::all(), EachIsa::name);

TEST_P(Operators, Norms) {
  const HostTensor x = floats({2}, {1, 7});
  const HostTensor weight = floats({2}, {1, 2});
  const HostTensor r(DType::kFloat32, {2});
  const HostTensor y(DType::kFloat32, {2});
  rmsnorm(x.view(), weight.view(), 0, 0, y.view());
  expect_values(y, {0.2, 2.8});
  layernorm(x.view(), weight.view(), x.view(), 0, y.view());
  expect_values(y, {0, 9});
  add_rmsnorm(x.view(), x.view(), weight.view(), 0, 1, r.view(), y.view());
  expect_values(r, {2, 14});
  expect_values(y, {0.4, 4.2});
  add_layernorm(x.view(), r.view(), weight.view(), {}, 0, r.view(), x.view());
  expect_values(r, {3, 21});
  expect_values(x, {-1, 2});
}

TEST_P(Operators, Softmax) {
  const HostTensor x = floats({2, 2}, {0, std::log(3.0F), 0, 0});
  const HostTensor y(DType::kFloat32, {2, 2});
  softmax(x.view(), -1, {}, y.view());
  expect_values(y, {0.25, 0.75, 0.5, 0.5});
  softmax(x.view(), 0, HostTensor::of<std::uint8_t>(DType::kBool, {2}, {0, 200}).view(), y.view());
  expect_values(y, {0, 0.75, 0, 0.25});
}

TEST_P(Operators, Activations) {
  const HostTensor x = floats({2, 1}, {1, -2});
  const HostTensor y(DType::kFloat32, {2, 1});
  const HostTensor half(DType::kFloat32, {1, 1});
  gelu(x.view(), GeluForm::kExact, y.view());
  expect_values(y, {0.8413447, -0.0455003});
  swiglu(x.view(), 0, half.view());
  expect_values(half, {-2 * 0.7310586});
  geglu(x.view(), -2, GeluForm::kTanh, half.view());
  expect_values(half, {-2 * 0.8411920});
  EXPECT_EQ(error_of([&] { swiglu(x.view(), 1, y.view()); }),
            "swiglu: x shape must be even along dim 1, got [2, 1]");
  EXPECT_EQ(error_of([&] { gelu(x.view(), GeluForm{7}, y.view()); }),
            "gelu: form must be kExact or kTanh, got 7");
}

TEST_P(Operators, Rope) {
  const HostTensor cos(DType::kFloat32, {3, 1});
  const HostTensor sin(DType::kFloat32, {3, 1});
  precompute_rope_embeddings(1e4, LinearScaling{4}, cos.view(), sin.view());
  expect_values(sin, {0, std::sin(0.25), std::sin(0.5)});

  const HostTensor q = floats({1, 1, 4}, {2, 0, 2, 0});
  const HostTensor k = floats({1, 1, 4}, {0, 1, 0, 0});
  const HostTensor ids = HostTensor::of<std::int32_t>(DType::kInt32, {1}, {2});
  const Rotation rotation{cos.view(), sin.view(), ids.view()};
  const QueriesAndKeys both{q.view(), k.view()};
  apply_rotary_pos_emb(both, rotation, both);
  expect_values(q, {2 * std::cos(0.5), 2 * std::sin(0.5), 2, 0});
  const HostTensor ones = floats({4}, {1, 1, 1, 1});
  qk_norm_rope(both, {ones.view(), ones.view(), 0}, rotation, both);
  expect_values(k, {-2 * std::sin(1), 2 * std::cos(1), 0, 0});
}

TEST_P(Operators, ReversedRowsGiveTheSameBitsAtRaggedWidths) {
  for (const int width : {1, 31, 70, 9001}) {
    const HostTensor x = HostTensor::random(DType::kBFloat16, {2, 3, width}, 1);
    const HostTensor table = HostTensor::random(DType::kFloat32, {2, width / 2}, 2);
    const HostTensor weight = HostTensor::random(DType::kBFloat16, {width}, 3);
    const auto results = [&](auto view_of) {
      const std::vector<HostTensor> y(5, HostTensor(DType::kBFloat16, x.view().shape));
      softmax(view_of(x), -1, weight.view(), view_of(y[0]));
      softmax(view_of(x), 0, {}, view_of(y[1]));
      gelu(view_of(x), GeluForm::kTanh, view_of(y[2]));
      qk_norm_rope({view_of(x), view_of(x)}, {weight.view(), weight.view()},
                   {table.view(), table.view(), {}, true}, {view_of(y[3]), view_of(y[4])});
      return std::vector{y[0].bytes(), y[1].bytes(), y[2].bytes(), y[3].bytes(), y[4].bytes()};
    };
    const auto reversed = [&](const HostTensor& tensor) {
      TensorView view = tensor.view();
      view.data = static_cast<std::uint16_t*>(view.data) + 2 * width;
      view.strides[1] = -width;
      return view;
    };
    EXPECT_EQ(results(reversed), results([](const HostTensor& tensor) { return tensor.view(); }));
  }
}

}  // namespace
}  // namespace spotweld::testing
