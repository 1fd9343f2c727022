// Fuses a custom function into the FP8 matmul. This one soft-caps and masks attention scores.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <spotweld/gemm_functor.cuh>
#include <spotweld/spotweld.hpp>

struct CappedCausal {
  float cap;

  __device__ float operator()(std::int64_t row, std::int64_t column, float value) const {
    return column > row ? -INFINITY : cap * tanhf(value / cap);
  }
};

namespace {

using spotweld::DType;

spotweld::TensorView allocate(DType dtype, const spotweld::Dims& shape) {
  auto tensor = spotweld::TensorView::contiguous(nullptr, dtype, spotweld::Device::cuda(), shape);
  cudaMallocManaged(&tensor.data, tensor.numel() * size_of(dtype));
  return tensor;
}

}  // namespace

int main() {
  if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    return std::puts("This example needs a GPU.") < 0;
  }
  constexpr int kTokens = 300, kWidth = 256;
  const auto x = allocate(DType::kFloat32, {kTokens, kWidth});
  for (int i = 0; i < kTokens * kWidth; ++i) static_cast<float*>(x.data)[i] = 0.25F;
  const spotweld::QuantizedView q = {allocate(DType::kFloat8E4M3, x.shape),
                                     allocate(DType::kFloat32, {kTokens, 1}), spotweld::kFp8Row};
  spotweld::quantize(x, {q});

  const auto scores = allocate(DType::kFloat32, {kTokens, kTokens});
  spotweld::scaled_mm_with(CappedCausal{30}, q, q, /*epilogue=*/{}, scores);

  cudaDeviceSynchronize();
  const float* row = static_cast<const float*>(scores.data) + 200 * kTokens;
  std::printf("%.2f %.2f %.2f\n", row[199], row[200], row[201]);  // 14.64 14.64 -inf
}
