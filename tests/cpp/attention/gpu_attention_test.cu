// The dense attention kernel: its values, its bounds, and dependent launch.
#include <algorithm>
#include <cmath>

#include "attention/dense/dense.hpp"
#include "support/gpu_support.cuh"

namespace spotweld::testing {
namespace {

constexpr std::int64_t kWidth = 128;

struct Attention {
  Attention(DType dtype, std::int64_t batch, std::int64_t queries, std::int64_t keys,
            std::int64_t heads)
      : q(HostTensor::random(dtype, {batch, queries, heads, kWidth}, 1)),
        k(HostTensor::random(dtype, {batch, keys, heads, kWidth}, 2)),
        v(HostTensor::random(dtype, {batch, keys, heads, kWidth}, 3)) {}

  std::vector<DeviceTensor> on_gpu() const {
    return {DeviceTensor(q), DeviceTensor(k), DeviceTensor(v), DeviceTensor(q)};
  }

  /// The last tensor is the output.
  static Bytes run(const std::vector<DeviceTensor>& t) {
    dense_attention(t[0].view(), t[1].view(), t[2].view(), t[3].view(), nullptr);
    return t[3].bytes();
  }

  /// Of one head of one query, numbered as `q` has them.
  std::vector<double> exact(std::int64_t row) const {
    const std::int64_t queries = q.view().shape[1], heads = q.view().shape[2];
    const std::int64_t keys = k.view().shape[1];
    std::vector<double> sums(kWidth);
    double mass = 0;
    for (std::int64_t key = 0; key < keys; ++key) {
      const std::int64_t at = ((row / heads / queries * keys + key) * heads + row % heads) * kWidth;
      double dot = 0;
      for (int i = 0; i < kWidth; ++i) dot += q[row * kWidth + i] * k[at + i];
      const double weight = std::exp(dot / std::sqrt(kWidth));
      for (int i = 0; i < kWidth; ++i) sums[i] += weight * v[at + i];
      mass += weight;
    }
    for (double& sum : sums) sum /= mass;
    return sums;
  }

  void check() const {
    const TensorView layout = q.view();
    const auto out = HostTensor::of(layout.dtype, layout.shape, run(on_gpu()));
    // The weights and the result are each rounded once, and the values are below 6.
    const double bound = 6 * (layout.dtype == DType::kFloat16 ? 0x1p-10 : 0x1p-7);
    for (std::int64_t row = 0; row < layout.numel() / kWidth; ++row) {
      const std::vector<double> expected = exact(row);
      for (int i = 0; i < kWidth; ++i) {
        ASSERT_NEAR(out[row * kWidth + i], expected[i], bound) << "row " << row << ", column " << i;
      }
    }
  }

  HostTensor q, k, v;
};

bool has_kernel() { return gpu::Queue(Device::cuda(), nullptr).has_wgmma(); }

TEST_P(Gpu, DenseAttentionFollowsItsFormula) {
  if (!has_kernel()) GTEST_SKIP() << "no wgmma";
  Attention(DType::kBFloat16, 2, 5, 3, 2).check();
  Attention(DType::kFloat16, 1, 260, 520, 1).check();   // More tiles than the ring has slots.
  Attention(DType::kBFloat16, 1, 2, 130, 140).check();  // More jobs than blocks.
  Attention sharp(DType::kFloat16, 1, 20, 300, 1);
  for (int i = 0; i < 20 * kWidth; ++i) sharp.q.set(i, 32 * sharp.q[i]);
  sharp.check();
}

TEST_P(Gpu, DenseAttentionReadsNothingBeforeThePredecessorHasFinished) {
  if (!has_kernel()) GTEST_SKIP() << "no wgmma";
  const Attention problem(DType::kBFloat16, 1, 130, 140, 1);
  const Bytes expected = Attention::run(problem.on_gpu());
  const auto source = problem.on_gpu(), late = problem.on_gpu();
  for (const DeviceTensor& tensor : late)
    check(cudaMemset(tensor.view().data, 0xFF, tensor.size()));
  LateCopies copies;
  copies.add(late, source);
  copies.launch();
  EXPECT_TRUE(Attention::run(late) == expected);
}

}  // namespace
}  // namespace spotweld::testing
