// out = epilogue(x @ weight^T) for 16-bit operands of any layout, with mma.sync, on SM80 and later.
//
// A CTA computes one of kLinearTiles, and each warp a part of that in FP32 accumulators. Where
// several warps divide K, their sums are added in a fixed order. The weight's rows are permuted on
// their way into smem, so that a lane ends up with runs of 8 neighbouring columns, and the epilogue
// needs no transpose. It rounds once.
#include <cstddef>
#include <cstdint>
#include <iterator>

#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/linear_kernels.hpp"
#include "gemm/schedule/tile_order.hpp"
#include "gemm/sm80/launch.cuh"
#include "gemm/sm80/mainloop.cuh"

namespace spotweld::gemm {
namespace sm80 {
namespace {

struct LinearKernelParams {
  LinearBatch batch;  ///< A single matmul is a batch of one, which may have an epilogue.
  TileOrder order;
};

/// A lane holds columns 2q and 2q + 1 of each accumulator fragment, where q is its id modulo 4.
/// This order makes those of four neighbouring fragments the output's columns 8q to 8q + 7.
struct InOctets {
  __device__ static constexpr int source_of(int row) {
    return (row & ~0b11110) | (row & 0b00110) << 2 | (row & 0b11000) >> 2;
  }
};

/// The `product` of mainloop(). It multiplies each step only once the next one is being
/// loaded, so a warp has MMAs to issue right after the barrier between two k-tiles.
template <TileConfig kTile, class T>
struct HalfProduct {
  typename WarpTile<kTile>::Acc acc = {};
  Fragments<kTile> pending = {};

  __device__ __forceinline__ void add(const Fragments<kTile>& fragments) {
    flush();
    pending = fragments;
  }
  __device__ __forceinline__ void flush() {
    pending.multiply(acc, [](float* sum, uint4 a, uint2 b) { mma<T>(sum, a, b); });
  }
  __device__ void load(int /*stage*/, int /*k_tile*/) {}
  __device__ void end_k_tile(int /*stage*/) {}
};

/// Adds the other slices' accumulators to that of slice 0. The whole CTA calls this.
template <TileConfig kTile, int N>
__device__ __forceinline__ void add_slices(Floats<N>& acc, std::byte* smem) {
  constexpr int kSliceThreads = kTile.threads() / kTile.slices;
  using Slice = float[N][kSliceThreads];
  static_assert((kTile.slices - 1) * sizeof(Slice) <= kTile.pipeline_bytes());
  auto* others = reinterpret_cast<Slice*>(smem);
  const unsigned slice = WarpTile<kTile>::slice(), thread = threadIdx.x % kSliceThreads;
  __syncthreads();
  if (slice > 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) others[slice - 1][i][thread] = acc[i];
  }
  __syncthreads();
  if (slice > 0) return;
#pragma unroll
  for (int other = 0; other < kTile.slices - 1; ++other) {
    acc = acc + Floats<N>::from([&](int i) { return others[other][i][thread]; });
  }
}

/// Applies the epilogue to the warp tile at (`first_row`, `first_column`), and stores it.
template <TileConfig kTile, class T, int N>
__device__ __forceinline__ void store_warp_tile(const EpilogueParams& epilogue,
                                                const Region& region, std::int64_t first_row,
                                                std::int64_t first_column, const Floats<N>& acc) {
  // Octets 2s and 2s + 1 are the lane's two rows of subtile s, which is 16 rows by 32 columns.
  constexpr int kOctets = N / 8, kSubtilesN = kTile.warp_n / 32;
  Floats<N> octets = Floats<N>::from(
      [&](int i) { return acc[i / 16 * 16 + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2]; });
  const auto row_of = [&](int octet) {
    return first_row + lane_id() / 4 + (octet / 2 / kSubtilesN * kMmaRows + octet % 2 * 8);
  };
  const auto column_of = [&](int octet) {
    return first_column + lane_id() % 4 * 8 + octet / 2 % kSubtilesN * 32;
  };

  const auto holds_packs = [](const Matrix& matrix) {
    return matrix.first.dtype != DType::kFloat32 && matrix.aligned_to(kPackBytes);
  };
  if (epilogue.activation != Activation::kNone || !holds_packs(epilogue.out) ||
      (epilogue.residual && !holds_packs(epilogue.residual)) ||
      first_column + kTile.warp_n > region.end_column) {
#pragma unroll 1
    for (int octet = 0; octet < kOctets; ++octet) {
      PlainOutput<T>{epilogue}(region, row_of(octet), column_of(octet),
                               select_subtile<8>(octets, octet));
    }
    return;
  }

  // The common case is unrolled, with every load before the first store, so that they all overlap.
  const auto pack_of = [&](const Matrix& matrix, int octet) {
    return reinterpret_cast<uint4*>(matrix[row_of(octet)].template as<T>() + column_of(octet));
  };
  if (epilogue.bias) {
    Floats<8> bias[kSubtilesN];
#pragma unroll
    for (int i = 0; i < kSubtilesN; ++i) {
      bias[i] = Columns<T, 8>(column_of(2 * i), region.end_column).load(epilogue.bias);
    }
    octets = octets + Floats<N>::from([&](int i) { return bias[i / 16 % kSubtilesN][i % 8]; });
  }
  if (epilogue.residual) {
    Pack<T> residual[kOctets] = {};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (row_of(octet) < region.end_row) residual[octet].bits = *pack_of(epilogue.residual, octet);
    }
    octets = octets + Floats<N>::from([&](int i) { return residual[i / 8].widen()[i % 8]; });
  }
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    if (row_of(octet) >= region.end_row) continue;
    *pack_of(epilogue.out, octet) = Pack<T>::narrow(octets.template part<8>(octet)).bits;
  }
}

template <int kIndex, class T>
__global__ void __launch_bounds__(kLinearTiles[kIndex].threads(), kLinearTiles[kIndex].ctas)
    linear_kernel(const __grid_constant__ LinearKernelParams p) {
  constexpr TileConfig kTile = kLinearTiles[kIndex];
  using Warp = WarpTile<kTile>;
  extern __shared__ __align__(1024) std::byte stages[];
  const LinearParams entry = p.batch[blockIdx.z];
  const auto [m, n, k] = entry.shape;
  const TileIndex tile = p.order[blockIdx.x];
  const std::int64_t first_row = std::int64_t{tile.row} * kTile.m;
  const std::int64_t first_column = std::int64_t{tile.column} * kTile.n;
  const TileLoader<kTile, kTile.m, T> x(entry.x, first_row, m);
  const TileLoader<kTile, kTile.n, T, InOctets> weight(entry.weight, first_column, n);
  pdl_wait();

  HalfProduct<kTile, T> product;
  mainloop<kTile, T>(x, weight, k, stages, product);
  product.flush();
  if constexpr (kTile.slices > 1) add_slices<kTile>(product.acc, stages);
  if (Warp::slice() > 0) return;

  EpilogueParams epilogue = p.batch.first.epilogue;
  epilogue.out = entry.epilogue.out;
  store_warp_tile<kTile, T>(epilogue, {0, m, n}, first_row + Warp::row(),
                            first_column + Warp::column(), product.acc);
}

template <int kIndex, class T>
void launch_linear(const LinearBatch& batch, const Queue& queue) {
  constexpr TileConfig kTile = kLinearTiles[kIndex];
  const GemmShape& shape = batch.first.shape;
  const TileOrder order(ceil_div(shape.m, kTile.m), ceil_div(shape.n, kTile.n),
                        kBandRows / kTile.m);
  launch(linear_kernel<kIndex, T>,
         {.grid = dim3(order.size(), 1, batch.count),
          .block = kTile.threads(),
          .smem_bytes = kTile.pipeline_bytes(),
          .max_smem_bytes = kTile.pipeline_bytes()},
         queue, {batch, order});
}

}  // namespace

void linear_in_tile(const LinearBatch& batch, int tile, const Queue& queue) {
  with_half_dtype(batch.first.dtype(), [&]<class T> {
    with_index<std::size(kLinearTiles)>(
        tile, [&]<int kIndex> { launch_linear<kIndex, T>(batch, queue); });
  });
}

}  // namespace sm80

template <class Batch>
void linear_sm80(const Batch& matmuls, const gpu::Queue& queue) {
  using namespace sm80;
  const LinearBatch batch{matmuls};
  const int tile =
      choose_tile(kLinearTiles, Operands::kHalf, model_of(queue), batch.first.shape, batch.count);
  linear_in_tile(batch, tile, queue);
}

template void linear_sm80(const LinearParams&, const gpu::Queue&);
template void linear_sm80(const LinearBatch&, const gpu::Queue&);

}  // namespace spotweld::gemm
