// out = epilogue(x @ weight^T) in float32, with no tensor cores: each output is one chain of fused
// multiply-adds, with k ascending. A block has a square of outputs, and a thread 4 x 4 of them.
#include "gemm/epilogue/epilogue.cuh"
#include "gemm/linear_kernels.hpp"
#include "gpu/runtime/launch.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

constexpr int kSide = 64;
constexpr int kDepth = 32;
constexpr int kEach = 4;
constexpr int kThreads = kSide * kSide / (kEach * kEach);

/// Indexed by k first. The padding spreads a row's values over the banks.
using Panel = float[kDepth][kSide + kEach];

template <class Layout>
__device__ void fill(Panel& panel, const Layout& matrix, std::int64_t first_row, std::int64_t rows,
                     std::int64_t first_column, std::int64_t columns) {
  const std::int64_t column = first_column + threadIdx.x % kDepth;
#pragma unroll
  for (int turn = 0; turn < kSide * kDepth / kThreads; ++turn) {
    const int i = (turn * kThreads + threadIdx.x) / kDepth;
    const Row row = matrix[min(first_row + i, rows - 1)];
    const bool inside = first_row + i < rows && column < columns;
    panel[threadIdx.x % kDepth][i] = inside ? row.as<float>()[column * row.step] : 0;
  }
}

__device__ Floats<kEach> four_from(const float& first) {
  return Pack<float>{reinterpret_cast<const uint4&>(first)}.widen();
}

template <class Matmuls>
__global__ void __launch_bounds__(kThreads) scalar_kernel(const __grid_constant__ Matmuls matmuls) {
  const auto& p = matmul_at(matmuls, blockIdx.z);
  alignas(16) __shared__ Panel x, weight;
  const auto [m, n, k] = p.shape;
  const auto across = static_cast<unsigned>(ceil_div(n, kSide));
  const std::int64_t first_row = std::int64_t{blockIdx.x / across} * kSide;
  const std::int64_t first_column = std::int64_t{blockIdx.x % across} * kSide;
  const int row = threadIdx.x / (kSide / kEach) * kEach;
  const int column = threadIdx.x % (kSide / kEach) * kEach;
  pdl_wait();

  Floats<kEach> sums[kEach] = {};
  for (std::int64_t depth = 0; depth < k; depth += kDepth) {
    fill(x, p.x, first_row, m, depth, k);
    fill(weight, p.weight, first_column, n, depth, k);
    __syncthreads();
#pragma unroll 8
    for (int d = 0; d < kDepth; ++d) {
      const Floats<kEach> a = four_from(x[d][row]);
      const Floats<kEach> b = four_from(weight[d][column]);
#pragma unroll
      for (int i = 0; i < kEach; ++i) sums[i] = fma(b.all(a[i]), b, sums[i]);
    }
    __syncthreads();
  }
  const PlainOutput<float, decltype(p.x)> output{p.epilogue};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    output({0, m, n}, first_row + row + i, first_column + column, sums[i]);
  }
}

}  // namespace

template <class Matmuls>
void linear_simt(const Matmuls& matmuls, const Queue& queue) {
  const auto& p = matmul_at(matmuls, 0);
  const auto blocks =
      static_cast<unsigned>(ceil_div(p.shape.m, kSide) * ceil_div(p.shape.n, kSide));
  launch(scalar_kernel<Matmuls>, {dim3(blocks, 1, count_of(matmuls)), kThreads}, queue, matmuls);
}

template void linear_simt(const LinearParams&, const Queue&);
template void linear_simt(const SkinnyParams&, const Queue&);
template void linear_simt(const LinearStack&, const Queue&);

}  // namespace spotweld::gemm
