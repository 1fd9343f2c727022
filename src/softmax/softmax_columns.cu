// Softmax down the columns of a batch of matrices, for a softmax dimension that is not contiguous.
// It makes the three passes of softmax_math.hpp, and rounds once, in the store.
//
// One CTA or cluster takes a column tile: up to eight packs wide, and as tall as the matrix.
// threadIdx.x selects the pack, so loads are still 16-byte vectors, and the threads along y take
// the rows in turn. Each thread copies its packs to private smem slots with cp.async, and reads
// them there in all three passes. A tile that is too tall for that streams through smem in pieces,
// and is read from global memory three times. Misaligned rows are realigned in smem, on their way
// in and out (tile_line.cuh).
#include <algorithm>
#include <bit>

#include "core/fast_divmod.hpp"
#include "gpu/fixed_point.cuh"
#include "gpu/rows/prefetch.cuh"
#include "gpu/sm90/cluster.cuh"
#include "softmax/mask.cuh"
#include "softmax/softmax_params.hpp"
#include "softmax/tile_line.cuh"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kMaxSmemPacks = 16;  // Packs per thread, so that three CTAs fit on an SM.
constexpr int kMaxTilePacks = 8;   // A tile is at most one 128-byte cache line wide.
constexpr int kMaxClusterCtas = 8;
constexpr int kLoadBatch = 8;  // The rows whose loads into registers are in flight together.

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

enum class ColumnVariant : std::uint8_t {
  kUnmasked,
  kFlags,     ///< A bool mask, which is applied to the slots once.
  kAdditive,  ///< A mask that is read in every pass, because the sums would not fit in the slots.
  /// Misaligned contiguous rows with a bool mask or none, in full-width tiles that fit in smem.
  kLines,
  kGeneric,  ///< Any layout and mask.
};

/// A thread's share of a column tile: the same pack of evenly spaced rows.
template <class T, ColumnVariant kVariant>
class ColumnFragment {
 public:
  using Where =
      std::conditional_t<kVariant == ColumnVariant::kGeneric, AnyPackCoord<T>, AlignedPackCoord<T>>;
  using Int = typename Where::Int;

  __device__ __forceinline__ explicit ColumnFragment(const ColumnParams& params)
      : tile(params.tiles_per_matrix(blockIdx.x).remainder),
        where(pack_column<T, Int>(tile), params.softmax.grid.width),
        // Threads past the last column still help to move a line.
        iters(where.inside || kVariant == ColumnVariant::kLines
                  ? ceil_div(static_cast<Int>(params.softmax.grid.extent[0]) - first_row(),
                             row_step())
                  : 0),
        first_row_(params.softmax.first_row_of(Int{params.tiles_per_matrix(blockIdx.x).quotient})) {
    first_row_.along[0] = first_row();
  }

  __device__ __forceinline__ RowCursor rows_of(const Rows& rows) const {
    return {rows[first_row_], std::int64_t{row_step()} * static_cast<Int>(rows.stride_bytes[0])};
  }

  /// In a tile of full width, a thread's rows are a multiple of 32 apart and so are aligned alike.
  __device__ __forceinline__ TileLine line_of(const RowCursor& rows, int width) const {
    const int first = tile * TileLine::kBytes;
    return TileLine(rows.row, first, min(width * int{sizeof(T)} - first, TileLine::kBytes));
  }

  const std::uint32_t tile;
  const Where where;
  const Int iters;

 private:
  __device__ static unsigned first_row() { return blockIdx.y * blockDim.y + threadIdx.y; }
  __device__ static unsigned row_step() { return gridDim.y * blockDim.y; }

  RowIndexOf<Int> first_row_;
};

/// Calls `use(i, load(i))` for each `i` below `count`, with up to kBatch of the loads in flight.
template <int kBatch, class Load, class Use>
__device__ __forceinline__ void in_batches(int count, Load load, Use use) {
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    decltype(load(0)) loaded[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < count) loaded[i] = load(first + i);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < count) use(first + i, loaded[i]);
    }
  }
}

/// A thread's slots in smem.
struct ColumnSlots {
  uint4* first;

  __device__ uint4& operator[](int i) const { return first[i * kThreads]; }
  /// The line of a full-width tile that holds slot `i`.
  __device__ std::byte* line(int i) const {
    return reinterpret_cast<std::byte*>(&(*this)[i] - threadIdx.x);
  }
};

/// Fills `count` slots from misaligned `rows`. The whole warp must call this.
__device__ __forceinline__ void fill_lines(const TileLine& line, RowCursor rows, ColumnSlots slots,
                                           int count) {
  RowCursor body_rows = rows;
#pragma unroll 1
  for (int i = 0; i < count; ++i) line.fetch_body(slots.line(i), body_rows.next());
  in_batches<kLoadBatch>(
      count, [&](int) { return line.fetch_ends(rows.next()); },
      [&](int i, const TileLine::Ends& ends) { line.stage_ends(slots.line(i), ends); });
  cp_async_wait_all();
  __syncwarp();
#pragma unroll 4
  for (int i = 0; i < kMaxSmemPacks; ++i) {
    uint4 pack;
    if (i < count) pack = line.read(slots.line(i));
    __syncwarp();
    if (i < count) slots[i] = pack;
  }
}

/// Fills `count` slots from the next `rows`, and applies the next `flags` if the variant has them.
template <class T, ColumnVariant kVariant>
__device__ __forceinline__ void fill_slots(const ColumnFragment<T, kVariant>& fragment,
                                           RowCursor& rows, RowCursor& flags, ColumnSlots slots,
                                           int count) {
  const auto& where = fragment.where;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const Row in = rows.next();
    if (where.is_one_access(in, kPackBytes)) {
      // Unlike cp_async_16(), this has L2 fetch the whole cache line at the first request.
      cp_async_16_or_zeros<false>(smem_address(&slots[i]), in.as<T>() + where.column,
                                  /*present=*/true);
    } else {
      slots[i] = load_pack<T>(in, where).bits;
    }
  }
  if constexpr (kVariant == ColumnVariant::kFlags) {
    in_batches<kLoadBatch>(
        count, [&](int) { return load_flags(flags.next(), where); },
        [&](int i, auto kept) {
          if (i == 0) cp_async_wait_all();
          slots[i] = apply_flags(Pack<T>{slots[i]}, kept).bits;
        });
  } else {
    cp_async_wait_all();
  }
}

template <class T, ColumnVariant kVariant>
__global__ __launch_bounds__(
    kThreads, kVariant == ColumnVariant::kUnmasked
                  ? 4
                  : 3) void column_softmax_kernel(const __grid_constant__ ColumnParams params) {
  using enum ColumnVariant;
  using Int = typename ColumnFragment<T, kVariant>::Int;
  constexpr bool kMasksEachPass = kVariant == kAdditive || kVariant == kGeneric;
  const SoftmaxParams& p = params.softmax;
  pdl_launch_dependents();
  const ColumnFragment<T, kVariant> fragment(params);
  const auto& where = fragment.where;
  const auto smem_packs = static_cast<Int>(params.smem_packs);
  extern __shared__ uint4 smem[];
  const ColumnSlots slots{smem + threadIdx.y * blockDim.x + threadIdx.x};
  // Under PDL the first wave can warm L2 while the previous kernel's last wave leaves memory idle.
  if (params.prefetch.in_first_wave()) {
    RowCursor x_rows = fragment.rows_of(p.x);
#pragma unroll 1
    for (Int i = 0; i < min(fragment.iters, smem_packs); ++i) {
      prefetch_l2(x_rows.next().as<T>() + where.column);
    }
  }
  pdl_wait();

  if constexpr (kVariant == kLines) {
    const RowCursor x_rows = fragment.rows_of(p.x);
    fill_lines(fragment.line_of(x_rows, p.grid.width), x_rows, slots, fragment.iters);
    if (p.mask) {
      RowCursor flags = fragment.rows_of(p.mask);
      in_batches<2>(
          fragment.iters, [&](int) { return load_flag_bytes(flags.next(), where, p.grid.width); },
          [&](int i, auto kept) { slots[i] = apply_flags(Pack<T>{slots[i]}, kept).bits; });
    }
  }
  bool loaded = false;
  // One pass: calls `run(i, x)` for each of the thread's masked packs, with the index of its slot.
  const auto for_each_pack = [&](auto run) {
    RowCursor x_rows = fragment.rows_of(p.x), mask_rows = fragment.rows_of(p.mask);
#pragma unroll 1
    for (Int first = 0; first < fragment.iters; first += smem_packs) {
      const int count = min(fragment.iters - first, smem_packs);
      if (kVariant != kLines && !loaded) fill_slots(fragment, x_rows, mask_rows, slots, count);
      if constexpr (kVariant == kAdditive) {
        const auto add = [&](int i, const Values<T>& mask) {
          run(i, Pack<T>{slots[i]}.widen() + mask);
        };
        if (mask_rows.row.dtype == kDTypeOf<T> || sizeof(T) == 4) {
          in_batches<4>(
              count, [&](int) { return load_pack<T>(mask_rows.next(), where); },
              [&](int i, const Pack<T>& mask) { add(i, mask.widen()); });
        } else {
          in_batches<2>(
              count, [&](int) { return load_as<float>(mask_rows.next(), where); }, add);
        }
      } else if constexpr (kVariant == kGeneric) {
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
          const Values<T> x = Pack<T>{slots[i]}.widen();
          run(i, p.mask ? masked(x, mask_rows.next(), where) : x);
        }
      } else {
#pragma unroll 4
        for (int i = 0; i < count; ++i) run(i, Pack<T>{slots[i]});
      }
    }
    loaded = fragment.iters <= smem_packs;
  };

  auto raw_max = Values<T>::all(-kInfinity);
  if constexpr (kMasksEachPass) {
    for_each_pack([&](int, const Values<T>& x) {
      raw_max = Values<T>::from([&](int i) { return max_or_nan(raw_max[i], x[i]); });
    });
  } else {
    auto largest = Pack<T>::narrow(raw_max);
    for_each_pack([&](int, const Pack<T>& x) { largest = largest.max_or_nan(x); });
    raw_max = largest.widen();
  }
  reduce_columns(raw_max.data, max_or_nan);
  const Values<T> column_max = raw_max.map(safe_max);
  const auto exponentials_of = [&](const auto& x) {
    if constexpr (kMasksEachPass) {
      return exponentials(x, column_max);
    } else {
      return exponentials(x.widen(), column_max);
    }
  };

  std::uint64_t column_sum[kPackSize<T>] = {};
  for_each_pack([&](int, const auto& x) {
    const Values<T> e = exponentials_of(x);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) column_sum[i] += to_fixed_point(e[i], p.scale);
  });
  reduce_columns(column_sum, [](std::uint64_t a, std::uint64_t b) { return a + b; });
  cluster_arrive();
  const auto inverse_sum =
      Values<T>::from([&](int i) { return inverse_sum_of(column_sum[i], column_max[i], p.scale); });

  RowCursor out_rows = fragment.rows_of(p.out);
  for_each_pack([&](int i, const auto& x) {
    const auto y = Pack<T>::narrow(exponentials_of(x) * inverse_sum);
    if constexpr (kVariant == kLines) {
      slots[i] = y.bits;
    } else {
      store_pack(out_rows.next(), where, y);
    }
  });
  if constexpr (kVariant == kLines) {
    const TileLine line = fragment.line_of(out_rows, p.grid.width);
    __syncwarp();
#pragma unroll 2
    for (Int i = 0; i < fragment.iters; ++i) line.write(slots.line(i), out_rows.next());
  }
  cluster_wait();  // A CTA's smem must outlive the others' reads of its sums.
}

template <class T>
auto column_softmax_kernel_for(const SoftmaxParams& p, bool holds_lines) {
  using enum ColumnVariant;
  const bool has_flags = p.mask.first.dtype == DType::kBool;
  if (takes_aligned_packs(p)) {
    if (!p.mask) return column_softmax_kernel<T, kUnmasked>;
    if (has_flags) return column_softmax_kernel<T, kFlags>;
    return column_softmax_kernel<T, kAdditive>;
  }
  const bool by_lines = (!p.mask || (has_flags && is_stageable(p.mask))) && holds_lines &&
                        p.grid.compact() && is_stageable(p.x) && is_stageable(p.out);
  return by_lines ? column_softmax_kernel<T, kLines> : column_softmax_kernel<T, kGeneric>;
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
  const bool holds_lines = tile_packs == TileLine::kLanes && fitting >= tile_packs;
  with_dtype(p.x.first.dtype, [&]<class T> {
    launch(column_softmax_kernel_for<T>(p, holds_lines), shape, queue, params);
  });
}

}  // namespace spotweld
