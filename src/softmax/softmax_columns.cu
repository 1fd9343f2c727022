// Softmax down the columns of a batch of matrices, for a softmax dimension that is not contiguous.
// It makes the three passes of softmax_math.hpp, and rounds once, in the store.
//
// One CTA takes a column tile: up to eight packs wide, and as tall as the matrix. threadIdx.x
// selects the pack, so loads are still 16-byte vectors, and threadIdx.y selects every blockDim.y-th
// row. Each thread copies its packs to private smem slots with cp.async, and reads them there in
// all three passes. A tile of more than 2048 rows does not fit, so it streams through smem in
// pieces and is read from global memory three times.
//
// The kernel stays below copy bandwidth. Tall tiles are narrower than a cache line, which makes L2
// the limit.
#include <algorithm>
#include <bit>

#include "core/fast_divmod.hpp"
#include "gpu/fixed_point.cuh"
#include "softmax/mask.cuh"
#include "softmax/softmax_params.hpp"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kMaxSmemPacks = 16;  // Packs per thread, so that three CTAs fit on an SM.
constexpr int kMaxTilePacks = 8;   // A tile is at most one 128-byte cache line wide.

/// Reduces each of a thread's N values over the threads of the CTA that have the same columns,
/// first by shuffles and then through smem. Every thread gets the results.
template <int N, class Value, class Combine>
__device__ __forceinline__ void reduce_columns(Value (&values)[N], Combine combine) {
  constexpr int kWarps = kThreads / kWarpSize;
  for (unsigned distance = blockDim.x; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (Value& value : values) value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  __shared__ Value smem_partials[kWarps][N][kMaxTilePacks];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (thread % kWarpSize < blockDim.x) {
#pragma unroll
    for (int i = 0; i < N; ++i) smem_partials[thread / kWarpSize][i][threadIdx.x] = values[i];
  }
  __syncthreads();
  if (threadIdx.y < N) {
    Value total = smem_partials[0][threadIdx.y][threadIdx.x];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      total = combine(total, smem_partials[warp][threadIdx.y][threadIdx.x]);
    }
    smem_partials[0][threadIdx.y][threadIdx.x] = total;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = smem_partials[0][i][threadIdx.x];
}

struct ColumnParams {
  SoftmaxParams softmax;
  FastDivmod tiles_per_matrix;
  std::int64_t smem_packs;  ///< The packs that a thread has room for in smem.
};

/// A thread's share of a column tile: the same pack of every blockDim.y-th row.
template <class T, template <class> class Where>
class ColumnFragment {
  using Int = typename Where<T>::Int;

 public:
  __device__ __forceinline__ explicit ColumnFragment(const ColumnParams& params)
      : where(pack_column<T, Int>(params.tiles_per_matrix(blockIdx.x).remainder),
              params.softmax.grid.width),
        iters(where.inside ? ceil_div(static_cast<Int>(params.softmax.grid.extent[0]) - threadIdx.y,
                                      blockDim.y)
                           : 0),
        first_row_(params.softmax.first_row_of(Int{params.tiles_per_matrix(blockIdx.x).quotient})) {
    first_row_.along[0] = threadIdx.y;
  }

  __device__ __forceinline__ Row row(const Rows& rows, Int iter) const {
    Row row = rows[first_row_];
    row.data += std::int64_t{iter * blockDim.y} * static_cast<Int>(rows.stride_bytes[0]);
    return row;
  }

  const Where<T> where;
  const Int iters;

 private:
  RowIndexOf<Int> first_row_;
};

template <class T, template <class> class Where>
__global__ __launch_bounds__(kThreads, 3) void column_softmax_kernel(
    const __grid_constant__ ColumnParams params) {
  using Int = typename Where<T>::Int;
  const SoftmaxParams& p = params.softmax;
  pdl_launch_dependents();
  const ColumnFragment<T, Where> fragment(params);
  const Where<T>& where = fragment.where;
  const auto smem_packs = static_cast<Int>(params.smem_packs);
  extern __shared__ uint4 smem[];
  uint4* slots = smem + threadIdx.y * blockDim.x + threadIdx.x;
  pdl_wait();

  bool loaded = false;
  // One pass: calls `run(iter, values)` for each of the thread's packs, after applying the mask.
  const auto for_each_pack = [&](auto run) {
#pragma unroll 1
    for (Int first = 0; first < fragment.iters; first += smem_packs) {
      const int count = min(fragment.iters - first, smem_packs);
#pragma unroll 1
      for (int i = 0; i < count && !loaded; ++i) {
        const Row in = fragment.row(p.x, first + i);
        if (where.is_one_access(in, kPackBytes)) {
          cp_async_16(slots + i * kThreads, in.as<T>() + where.column);
        } else {
          slots[i * kThreads] = load_pack<T>(in, where).bits;
        }
      }
      cp_async_wait_all();
#pragma unroll 2
      for (int i = 0; i < count; ++i) {
        const Values<T> x = Pack<T>{slots[i * kThreads]}.widen();
        run(first + i, p.mask ? masked(x, fragment.row(p.mask, first + i), where) : x);
      }
    }
    loaded = fragment.iters <= smem_packs;
  };

  auto raw_max = Values<T>::all(-kInfinity);
  for_each_pack([&](Int, const Values<T>& x) {
    raw_max = Values<T>::from([&](int i) { return max_or_nan(raw_max[i], x[i]); });
  });
  reduce_columns(raw_max.data, max_or_nan);
  const Values<T> column_max = raw_max.map(safe_max);

  std::uint64_t column_sum[kPackSize<T>] = {};
  for_each_pack([&](Int, const Values<T>& x) {
    const Values<T> e = exponentials(x, column_max);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) column_sum[i] += to_fixed_point(e[i], p.scale);
  });
  reduce_columns(column_sum, [](std::uint64_t a, std::uint64_t b) { return a + b; });
  const auto inverse_sum =
      Values<T>::from([&](int i) { return inverse_sum_of(column_sum[i], column_max[i], p.scale); });

  for_each_pack([&](Int iter, const Values<T>& x) {
    store_pack(fragment.row(p.out, iter), where,
               Pack<T>::narrow(exponentials(x, column_max) * inverse_sum));
  });
}

}  // namespace

void softmax_down_columns(const SoftmaxParams& p, const Queue& queue) {
  // A tile is narrowed until it fits in smem. If that would leave less than a 32-byte sector per
  // row, it keeps its full width and is streamed.
  const std::int64_t length = p.grid.extent[0];
  const std::int64_t packs = packs_in(p.grid.width, p.x.first.dtype);
  const std::uint64_t fitting = std::bit_floor<std::uint64_t>(kMaxSmemPacks * kThreads / length);
  const auto tile_packs = static_cast<unsigned>(std::min<std::uint64_t>(
      {fitting < 2 ? kMaxTilePacks : fitting, std::bit_ceil<std::uint64_t>(packs), kMaxTilePacks}));
  const dim3 block(tile_packs, kThreads / tile_packs);
  const std::uint32_t tiles_per_matrix = ceil_div(packs, tile_packs);
  const std::uint32_t smem_packs = std::min<std::int64_t>(ceil_div(length, block.y), kMaxSmemPacks);
  const LaunchShape shape{dim3(p.matrices() * tiles_per_matrix), block,
                          smem_packs * kThreads * sizeof(uint4)};
  const ColumnParams params{p, FastDivmod(tiles_per_matrix), smem_packs};
  with_dtype(p.x.first.dtype, [&]<class T> {
    launch(takes_aligned_packs(p) ? column_softmax_kernel<T, AlignedPackCoord>
                                  : column_softmax_kernel<T, AnyPackCoord>,
           shape, queue, params);
  });
}

}  // namespace spotweld
