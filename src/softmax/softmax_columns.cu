// Softmax down the columns of a batch of matrices, for a softmax dimension that is not contiguous.
// It makes the three passes of softmax_math.hpp, and rounds once, in the store.
//
// One CTA or cluster takes a column tile: up to eight packs wide, and as tall as the matrix.
// threadIdx.x selects the pack, so loads are still 16-byte vectors, and the threads along y take
// the rows in turn. Each thread copies its packs to private smem slots with cp.async, and reads
// them there in all three passes. A tile that is too tall for that streams through smem in pieces,
// and is read from global memory three times.
#include <algorithm>
#include <bit>

#include "core/fast_divmod.hpp"
#include "gpu/fixed_point.cuh"
#include "gpu/rows/prefetch.cuh"
#include "gpu/sm90/cluster.cuh"
#include "softmax/mask.cuh"
#include "softmax/softmax_params.hpp"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kMaxSmemPacks = 16;  // Packs per thread, so that three CTAs fit on an SM.
constexpr int kMaxTilePacks = 8;   // A tile is at most one 128-byte cache line wide.
constexpr int kMaxClusterCtas = 8;

/// Reduces each of a thread's N values over the threads that have the same columns: by shuffles,
/// then through smem, and then across the cluster. Every thread gets the results.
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
  cluster_sync();
  const bool in_cluster = gridDim.y > 1;
  if (in_cluster) {
    if (threadIdx.y < N) {
      Value& own = smem_partials[0][threadIdx.y][threadIdx.x];
      Value total = map_shared_rank(own, 0);
#pragma unroll 4
      for (unsigned rank = 1; rank < gridDim.y; ++rank) {
        total = combine(total, map_shared_rank(own, rank));
      }
      smem_partials[1][threadIdx.y][threadIdx.x] = total;
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = smem_partials[in_cluster][i][threadIdx.x];
}

struct ColumnParams {
  SoftmaxParams softmax;
  FastDivmod tiles_per_matrix;
  std::int64_t smem_packs;  ///< The packs that a thread has room for in smem.
  PrefetchPlan prefetch;
};

/// Steps through a thread's rows of one operand, at the cost of one addition for each.
struct RowCursor {
  Row row;
  std::int64_t stride_bytes;

  __device__ __forceinline__ Row next() {
    const Row current = row;
    row.data += stride_bytes;
    return current;
  }
};

/// A thread's share of a column tile: the same pack of evenly spaced rows.
template <class T, template <class> class Where>
class ColumnFragment {
  using Int = typename Where<T>::Int;

 public:
  __device__ __forceinline__ explicit ColumnFragment(const ColumnParams& params)
      : where(pack_column<T, Int>(params.tiles_per_matrix(blockIdx.x).remainder),
              params.softmax.grid.width),
        iters(where.inside ? ceil_div(static_cast<Int>(params.softmax.grid.extent[0]) - first_row(),
                                      row_step())
                           : 0),
        first_row_(params.softmax.first_row_of(Int{params.tiles_per_matrix(blockIdx.x).quotient})) {
    first_row_.along[0] = first_row();
  }

  __device__ __forceinline__ RowCursor rows_of(const Rows& rows) const {
    return {rows[first_row_], std::int64_t{row_step()} * static_cast<Int>(rows.stride_bytes[0])};
  }

  const Where<T> where;
  const Int iters;

 private:
  __device__ static unsigned first_row() { return blockIdx.y * blockDim.y + threadIdx.y; }
  __device__ static unsigned row_step() { return gridDim.y * blockDim.y; }

  RowIndexOf<Int> first_row_;
};

template <class T, template <class> class Where, bool kMayMask>
__global__ __launch_bounds__(kThreads, kMayMask ? 3 : 4) void column_softmax_kernel(
    const __grid_constant__ ColumnParams params) {
  using Int = typename Where<T>::Int;
  constexpr int kUnroll = kMayMask ? 1 : 4;
  const SoftmaxParams& p = params.softmax;
  pdl_launch_dependents();
  const ColumnFragment<T, Where> fragment(params);
  const Where<T>& where = fragment.where;
  const auto smem_packs = static_cast<Int>(params.smem_packs);
  extern __shared__ uint4 smem[];
  uint4* slots = smem + threadIdx.y * blockDim.x + threadIdx.x;
  // Under PDL the first wave can warm L2 while the previous kernel's last wave leaves memory idle.
  if (params.prefetch.in_first_wave()) {
    RowCursor x_rows = fragment.rows_of(p.x);
#pragma unroll 1
    for (Int i = 0; i < min(fragment.iters, smem_packs); ++i) {
      prefetch_l2(x_rows.next().as<T>() + where.column);
    }
  }
  pdl_wait();

  bool loaded = false;
  // One pass: calls `run(pack)` for each of the thread's packs.
  const auto for_each_pack = [&](auto run) {
    RowCursor x_rows = fragment.rows_of(p.x);
#pragma unroll 1
    for (Int first = 0; first < fragment.iters; first += smem_packs) {
      const int count = min(fragment.iters - first, smem_packs);
#pragma unroll 1
      for (int i = 0; i < count && !loaded; ++i) {
        const Row in = x_rows.next();
        if (where.is_one_access(in, kPackBytes)) {
          // Unlike cp_async_16(), this has L2 fetch the whole cache line at the first request.
          cp_async_16_or_zeros<false>(smem_address(slots + i * kThreads), in.as<T>() + where.column,
                                      /*present=*/true);
        } else {
          slots[i * kThreads] = load_pack<T>(in, where).bits;
        }
      }
      cp_async_wait_all();
#pragma unroll kUnroll
      for (int i = 0; i < count; ++i) run(Pack<T>{slots[i * kThreads]});
    }
    loaded = fragment.iters <= smem_packs;
  };
  const auto for_each_masked = [&](auto run) {
    RowCursor mask_rows = fragment.rows_of(p.mask);
    for_each_pack([&](const Pack<T>& x) {
      run(kMayMask && p.mask ? masked(x.widen(), mask_rows.next(), where) : x.widen());
    });
  };

  auto raw_max = Values<T>::all(-kInfinity);
  if constexpr (kMayMask) {
    for_each_masked([&](const Values<T>& x) {
      raw_max = Values<T>::from([&](int i) { return max_or_nan(raw_max[i], x[i]); });
    });
  } else {
    auto largest = Pack<T>::narrow(raw_max);
    for_each_pack([&](const Pack<T>& x) { largest = largest.max_or_nan(x); });
    raw_max = largest.widen();
  }
  reduce_columns(raw_max.data, max_or_nan);
  const Values<T> column_max = raw_max.map(safe_max);

  std::uint64_t column_sum[kPackSize<T>] = {};
  for_each_masked([&](const Values<T>& x) {
    const Values<T> e = exponentials(x, column_max);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) column_sum[i] += to_fixed_point(e[i], p.scale);
  });
  reduce_columns(column_sum, [](std::uint64_t a, std::uint64_t b) { return a + b; });
  cluster_arrive();
  const auto inverse_sum =
      Values<T>::from([&](int i) { return inverse_sum_of(column_sum[i], column_max[i], p.scale); });

  RowCursor out_rows = fragment.rows_of(p.out);
  for_each_masked([&](const Values<T>& x) {
    store_pack(out_rows.next(), where, Pack<T>::narrow(exponentials(x, column_max) * inverse_sum));
  });
  cluster_wait();  // A CTA's smem must outlive the others' reads of its sums.
}

}  // namespace

void softmax_down_columns(const SoftmaxParams& p, const Queue& queue) {
  // A tile that does not fit in a CTA's smem first spreads over a cluster, and is then narrowed,
  // which makes L2 the limit. If that would leave less than a 32-byte sector per row, it keeps its
  // full width and is streamed.
  constexpr int kCtaPacks = kMaxSmemPacks * kThreads;
  const int max_ctas = std::min(queue.max_cluster_size(), kMaxClusterCtas);
  const std::int64_t length = p.grid.extent[0];
  const std::int64_t packs = packs_in(p.grid.width, p.x.first.dtype);
  const std::uint64_t fitting = std::bit_floor<std::uint64_t>(max_ctas * kCtaPacks / length);
  const auto tile_packs = static_cast<unsigned>(std::min<std::uint64_t>(
      {fitting < 2 ? kMaxTilePacks : fitting, std::bit_ceil<std::uint64_t>(packs), kMaxTilePacks}));
  const unsigned ctas = std::min<std::int64_t>(ceil_div(length * tile_packs, kCtaPacks), max_ctas);
  const dim3 block(tile_packs, kThreads / tile_packs);
  const std::uint32_t tiles_per_matrix = ceil_div(packs, tile_packs);
  const std::uint32_t smem_packs =
      std::min<std::int64_t>(ceil_div(length, block.y * ctas), kMaxSmemPacks);
  const LaunchShape shape{dim3(p.matrices() * tiles_per_matrix, ctas), block,
                          smem_packs * kThreads * sizeof(uint4)};
  const ColumnParams params{p, FastDivmod(tiles_per_matrix), smem_packs,
                            PrefetchPlan(shape, queue, /*resident_threads=*/kThreads)};
  with_dtype(p.x.first.dtype, [&]<class T> {
    const auto kernel = !takes_aligned_packs(p) ? column_softmax_kernel<T, AnyPackCoord, true>
                        : p.mask                ? column_softmax_kernel<T, AlignedPackCoord, true>
                                                : column_softmax_kernel<T, AlignedPackCoord, false>;
    launch(kernel, shape, queue, params);
  });
}

}  // namespace spotweld
