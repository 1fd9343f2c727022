// Softmax down the columns of matrices, for a dimension that is not the contiguous one.
//
// A block takes a strip of columns. threadIdx.x picks a pack of them, so that reads are as wide as
// along a row, and threadIdx.y every blockDim.y-th row. Each thread copies its packs to shared
// memory and sweeps over them three times. A strip too long for that passes through in pieces, and
// is read three times.
#include <algorithm>
#include <bit>

#include "core/fast_divmod.hpp"
#include "gpu/masses.cuh"
#include "softmax/mask.cuh"
#include "softmax/softmax_params.hpp"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kMaxKept = 16;   // Packs for each thread: three blocks fit an SM.
constexpr int kMaxAcross = 8;  // Packs in a strip: a 128-byte line.

/// Combines each of a thread's N values with those of the threads that have the same columns.
template <int N, class Value, class Combine>
__device__ __forceinline__ void reduce_columns(Value (&values)[N], Combine combine) {
  constexpr int kWarps = kThreads / kWarpSize;
  for (unsigned distance = blockDim.x; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (Value& value : values) value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  __shared__ Value by_warp[kWarps][N][kMaxAcross];
  const unsigned me = threadIdx.y * blockDim.x + threadIdx.x;
  if (me % kWarpSize < blockDim.x) {
#pragma unroll
    for (int i = 0; i < N; ++i) by_warp[me / kWarpSize][i][threadIdx.x] = values[i];
  }
  __syncthreads();
  if (threadIdx.y < N) {
    Value total = by_warp[0][threadIdx.y][threadIdx.x];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp)
      total = combine(total, by_warp[warp][threadIdx.y][threadIdx.x]);
    by_warp[0][threadIdx.y][threadIdx.x] = total;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = by_warp[0][i][threadIdx.x];
}

struct ColumnParams {
  SoftmaxParams softmax;
  FastDivmod strips;  ///< In a matrix.
  std::int64_t kept;  ///< Packs that a thread has room for.
};

/// A thread's part of a strip: the same pack of every blockDim.y-th row.
template <class T, template <class> class Where>
class OperandFragment {
  using Int = typename Where<T>::Int;

 public:
  __device__ __forceinline__ explicit OperandFragment(const ColumnParams& params)
      : where(column_of_turn<T, Int>(params.strips(blockIdx.x).remainder),
              params.softmax.grid.width),
        turns(where.inside ? ceil_div(static_cast<Int>(params.softmax.grid.extent[0]) - threadIdx.y,
                                      blockDim.y)
                           : 0),
        top_(params.softmax.top_of(Int{params.strips(blockIdx.x).quotient})) {
    top_.along[0] = threadIdx.y;
  }

  __device__ __forceinline__ Row row(const Rows& rows, Int turn) const {
    Row row = rows[top_];
    row.data += std::int64_t{turn * blockDim.y} * static_cast<Int>(rows.stride_bytes[0]);
    return row;
  }

  const Where<T> where;
  const Int turns;

 private:
  RowIndexOf<Int> top_;
};

template <class T, template <class> class Where>
__global__ __launch_bounds__(kThreads, 3) void column_softmax_kernel(
    const __grid_constant__ ColumnParams params) {
  using Int = typename Where<T>::Int;
  const SoftmaxParams& p = params.softmax;
  pdl_launch_dependents();
  const OperandFragment<T, Where> strip(params);
  const Where<T>& where = strip.where;
  const auto kept = static_cast<Int>(params.kept);
  extern __shared__ uint4 packs[];
  uint4* mine = packs + threadIdx.y * blockDim.x + threadIdx.x;
  pdl_wait();

  bool loaded = false;
  const auto sweep = [&](auto run) {
#pragma unroll 1
    for (Int first = 0; first < strip.turns; first += kept) {
      const int count = min(strip.turns - first, kept);
#pragma unroll 1
      for (int i = 0; i < count && !loaded; ++i) {
        const Row in = strip.row(p.x, first + i);
        if (where.is_one_access(in, kPackBytes)) {
          cp_async_16(mine + i * kThreads, in.as<T>() + where.column);
        } else {
          mine[i * kThreads] = load_pack<T>(in, where).bits;
        }
      }
      cp_async_wait_all();
#pragma unroll 2
      for (int i = 0; i < count; ++i) {
        const Values<T> x = Pack<T>{mine[i * kThreads]}.widen();
        run(first + i, p.mask ? masked(x, strip.row(p.mask, first + i), where) : x);
      }
    }
    loaded = strip.turns <= kept;
  };

  auto largest = Values<T>::all(-kInfinity);
  sweep([&](Int, const Values<T>& x) {
    largest = Values<T>::from([&](int i) { return max_or_nan(largest[i], x[i]); });
  });
  reduce_columns(largest.data, max_or_nan);
  const Values<T> peak = largest.map(peak_of);

  std::uint64_t mass[kPackSize<T>] = {};
  sweep([&](Int, const Values<T>& x) {
    const Values<T> e = exponentials(x, peak);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) mass[i] += mass_of(e[i], p.scale);
  });
  reduce_columns(mass, [](std::uint64_t a, std::uint64_t b) { return a + b; });
  const auto normalizer =
      Values<T>::from([&](int i) { return normalizer_of(mass[i], peak[i], p.scale); });

  sweep([&](Int turn, const Values<T>& x) {
    store_pack(strip.row(p.out, turn), where, Pack<T>::narrow(exponentials(x, peak) * normalizer));
  });
}

}  // namespace

void softmax_down_columns(const SoftmaxParams& p, const Queue& queue) {
  // A strip is narrowed until it fits, unless that leaves less than a 32-byte sector.
  const std::int64_t length = p.grid.extent[0];
  const std::int64_t packs = packs_in(p.grid.width, p.x.first.dtype);
  const std::uint64_t fitting = std::bit_floor<std::uint64_t>(kMaxKept * kThreads / length);
  const auto across = static_cast<unsigned>(std::min<std::uint64_t>(
      {fitting < 2 ? kMaxAcross : fitting, std::bit_ceil<std::uint64_t>(packs), kMaxAcross}));
  const dim3 block(across, kThreads / across);
  const std::uint32_t strips = ceil_div(packs, across);
  const std::uint32_t kept = std::min<std::int64_t>(ceil_div(length, block.y), kMaxKept);
  const LaunchShape shape{dim3(p.matrices() * strips), block, kept * kThreads * sizeof(uint4)};
  const ColumnParams params{p, FastDivmod(strips), kept};
  with_dtype(p.x.first.dtype, [&]<class T> {
    launch(takes_whole_packs(p) ? column_softmax_kernel<T, WholePack>
                                : column_softmax_kernel<T, AnyPack>,
           shape, queue, params);
  });
}

}  // namespace spotweld
