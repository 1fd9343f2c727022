// The naive quantized matmuls, which the MAX compatibility layer offers and the tests check the
// fast kernels against. A thread computes one output as a chain of FP32 fused multiply-adds, with k
// ascending.
#include "gemm/epilogue/epilogue.cuh"
#include "gemm/scaled_params.hpp"
#include "gemm/schedule/group_order.cuh"
#include "gemm/schedule/ungrouped_rows.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld {
namespace {

constexpr int kThreads = 256;

__device__ float product_at(const ScaledParams& p, int row, int column, int expert) {
  if (expert < 0) return gemm::fill_value(expert);
  const Row a = p.a.codes_of(row), a_scales = p.a.scales_of(row);
  const Row b = p.b.codes_of(column, expert), b_scales = p.b.scales_of(column, expert);
  float sum = 0;
#pragma unroll 1
  for (int k = 0; k < p.shape.k; ++k) {
    sum = fmaf(p.a.decode(p.a.code(a, k)) * p.a.scale(a_scales, k),
               p.b.decode(p.b.code(b, k)) * p.b.scale(b_scales, k), sum);
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads) naive_kernel(const __grid_constant__ ScaledParams p) {
  gpu::pdl_wait();
  if (p.groups)
    gemm::check_groups_and_zero_ungrouped(p.group_options, p.groups, p.shape, p.epilogue.out,
                                          kThreads / gpu::kWarpSize);
  const std::int64_t output = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (output >= p.shape.m * p.shape.n) return;
  const int row = output / p.shape.n, column = output % p.shape.n;
  // Search for the row's group. Without groups, the first guess already contains the row.
  Groups::Group group{0, p.groups ? 0 : row + 1, 0};
  for (int i = 0; row < group.begin || row >= group.end; ++i) {
    if (i == p.groups.count) return;
    group = p.groups.at(i, p.shape.m);
  }
  gemm::Columns<gemm::EitherHalf, 1>(column, p.shape.n)
      .store(p.epilogue.out[row], {product_at(p, row, column, group.expert)});
}

}  // namespace

void naive_scaled_mm_cuda(const ScaledParams& p, const gpu::Queue& queue) {
  const auto ctas = static_cast<unsigned>(ceil_div(p.shape.m * p.shape.n, kThreads));
  gpu::launch(naive_kernel, {.grid = ctas, .block = kThreads}, queue, p);
}

}  // namespace spotweld
