// out = epilogue(x @ weight^T) in float32, with no tensor cores and so no TF32 rounding.
//
// A CTA computes a 64 x 64 tile, and each thread 4 x 4 of it. The operands pass through smem in
// k-tiles of 32. Each output is one chain of fused multiply-adds, with k ascending.
#include "gemm/epilogue/epilogue.cuh"
#include "gemm/linear_kernels.hpp"
#include "gpu/runtime/launch.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

constexpr int kTileSize = 64;
constexpr int kTileK = 32;
constexpr int kThreadTile = 4;
constexpr int kThreads = kTileSize * kTileSize / (kThreadTile * kThreadTile);

/// One operand's k-tile, transposed. The padding spreads an operand row over the smem banks.
using SmemTile = float[kTileK][kTileSize + kThreadTile];

template <class Layout>
__device__ void load_tile(SmemTile& tile, const Layout& matrix, std::int64_t first_row,
                          std::int64_t rows, std::int64_t first_column, std::int64_t columns) {
  const std::int64_t column = first_column + threadIdx.x % kTileK;
#pragma unroll
  for (int iteration = 0; iteration < kTileSize * kTileK / kThreads; ++iteration) {
    const int i = (iteration * kThreads + threadIdx.x) / kTileK;
    const Row row = matrix[min(first_row + i, rows - 1)];
    const bool inside = first_row + i < rows && column < columns;
    tile[threadIdx.x % kTileK][i] = inside ? row.as<float>()[column * row.step] : 0;
  }
}

__device__ Floats<kThreadTile> load_four(const float& first) {
  return Pack<float>{reinterpret_cast<const uint4&>(first)}.widen();
}

template <class Batch>
__global__ void __launch_bounds__(kThreads) simt_kernel(const __grid_constant__ Batch batch) {
  const auto& p = batch_entry(batch, blockIdx.z);
  alignas(16) __shared__ SmemTile x, weight;
  const auto [m, n, k] = p.shape;
  const auto tiles_n = static_cast<unsigned>(ceil_div(n, kTileSize));
  const std::int64_t first_row = std::int64_t{blockIdx.x / tiles_n} * kTileSize;
  const std::int64_t first_column = std::int64_t{blockIdx.x % tiles_n} * kTileSize;
  const int row = threadIdx.x / (kTileSize / kThreadTile) * kThreadTile;
  const int column = threadIdx.x % (kTileSize / kThreadTile) * kThreadTile;
  pdl_wait();

  Floats<kThreadTile> acc[kThreadTile] = {};
  for (std::int64_t first_k = 0; first_k < k; first_k += kTileK) {
    load_tile(x, p.x, first_row, m, first_k, k);
    load_tile(weight, p.weight, first_column, n, first_k, k);
    __syncthreads();
#pragma unroll 8
    for (int d = 0; d < kTileK; ++d) {
      const Floats<kThreadTile> a = load_four(x[d][row]);
      const Floats<kThreadTile> b = load_four(weight[d][column]);
#pragma unroll
      for (int i = 0; i < kThreadTile; ++i) acc[i] = fma(b.all(a[i]), b, acc[i]);
    }
    __syncthreads();
  }
  const PlainOutput<float, decltype(p.x)> output{p.epilogue};
#pragma unroll
  for (int i = 0; i < kThreadTile; ++i) {
    output({0, m, n}, first_row + row + i, first_column + column, acc[i]);
  }
}

}  // namespace

template <class Batch>
void linear_simt(const Batch& batch, const Queue& queue) {
  const auto& p = batch_entry(batch, 0);
  const auto ctas =
      static_cast<unsigned>(ceil_div(p.shape.m, kTileSize) * ceil_div(p.shape.n, kTileSize));
  launch(simt_kernel<Batch>, {dim3(ctas, 1, batch_size(batch)), kThreads}, queue, batch);
}

template void linear_simt(const LinearParams&, const Queue&);
template void linear_simt(const SkinnyParams&, const Queue&);
template void linear_simt(const LinearBatch&, const Queue&);

}  // namespace spotweld::gemm
