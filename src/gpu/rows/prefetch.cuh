// Software prefetching for row kernels, into L2 and into L1.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "core/rows.hpp"
#include "gpu/ptx.cuh"
#include "gpu/rows/access.cuh"
#include "gpu/runtime/queue.hpp"

namespace spotweld::gpu {

/// Returns the element size of a row of float32, float16, bfloat16 or bool.
__device__ __forceinline__ unsigned element_bytes(const Row& row) {
  return row.dtype == DType::kFloat32 ? 4 : row.dtype == DType::kBool ? 1 : 2;
}

/// Prefetches columns `begin` to `end` of a row into L2, dividing the cache lines among the team's
/// threads in this CTA. Does nothing for an absent or strided row.
__device__ __forceinline__ void team_prefetch_l2(const Row& row, std::int64_t begin,
                                                 std::int64_t end) {
  constexpr int kCacheLineBytes = 128;
  if (!row || row.step != 1) return;
#pragma unroll 1
  for (std::int64_t at = begin * element_bytes(row) + threadIdx.x * kCacheLineBytes;
       at < end * element_bytes(row); at += blockDim.x * kCacheLineBytes) {
    prefetch_l2(row.data + at);
  }
}

/// Prefetches this thread's fragment of a row into L2. Does nothing for an absent or strided row.
template <class T, int kPacks, template <class> class Where>
__device__ __forceinline__ void prefetch_l2(const Row& row,
                                            const RowFragment<T, kPacks, Where>& fragment) {
  if (!row || (std::is_same_v<Where<T>, AnyPackCoord<T>> && row.step != 1)) return;
  fragment.for_each([&](const Where<T>& where) {
    if (where.inside) prefetch_l2(row.data + where.column * element_bytes(row));
  });
}

/// Decides which CTAs of a launch prefetch rows into L2 on behalf of later CTAs. A CTA has no loads
/// in flight while it reduces a row, so without this the SMs would not keep memory busy.
class PrefetchPlan {
 public:
  /// The best prefetch distance measured on an H100. At 10 MB, lines are evicted before their use.
  static constexpr int kDistanceBytes = 4'000'000;

  PrefetchPlan() = default;

  /// The first wave, the CTAs that start at once, is estimated from `resident_threads` on each SM.
  PrefetchPlan(const LaunchShape& shape, const Queue& queue, unsigned resident_threads = 1024)
      : first_wave_(queue.sm_count() * resident_threads /
                    (shape.block.x * shape.block.y * shape.grid.y)) {}

  /// Makes each team prefetch the row `distance` rows after its own, if that row exists and is not
  /// in the first wave. The grid's `ctas` cover the `rows` in order, `rows_per_cta` at a time.
  void set_distance(std::int64_t distance, std::int64_t rows, std::int64_t ctas, int rows_per_cta) {
    if (distance == 0 || distance >= rows) return;
    const std::int64_t ctas_per_row = ctas / ceil_div(rows, rows_per_cta);
    const std::int64_t end = (rows - distance) / rows_per_cta * ctas_per_row;
    distance_ = distance;
    first_prefetcher_ =
        std::clamp<std::int64_t>(first_wave_ - distance / rows_per_cta * ctas_per_row, 0, end);
    prefetchers_ = end - first_prefetcher_;
  }

  /// Sets the distance to the number of rows in which a kernel reads `bytes` from `inputs`.
  /// Prefetching stays off if the rows of an input are not evenly spaced.
  void set_distance_bytes(std::int64_t bytes, std::initializer_list<const Rows*> inputs,
                          const RowGrid& grid, const LaunchShape& shape) {
    std::int64_t row_bytes = 0;
    for (const Rows* rows : inputs) {
      if (rows->broadcast()) continue;
      if (!rows->evenly_spaced(grid)) return;
      row_bytes += grid.width * size_of(rows->first.dtype);
    }
    if (row_bytes != 0) set_distance(bytes / row_bytes, grid.rows, shape.grid.x, shape.block.y);
  }

  /// True for the CTAs that start together on cold caches, perhaps while the previous kernel still
  /// runs. No earlier CTA prefetches for them, so they prefetch their own rows before pdl_wait().
  __device__ bool in_first_wave() const { return blockIdx.x < first_wave_; }
  /// True if this CTA should call request_ahead().
  __device__ bool looks_ahead() const { return blockIdx.x - first_prefetcher_ < prefetchers_; }
  __device__ std::uint32_t distance() const { return distance_; }

  /// The row that lies distance() rows after `row`, which is this team's own row of `rows`.
  template <class Int = std::uint32_t>
  __device__ __forceinline__ Row row_ahead(Row row, const Rows& rows) const {
    row.data += std::int64_t{distance_} * static_cast<Int>(rows.stride_bytes[0]);
    return row;
  }

  /// Prefetches `fragment` of row_ahead().
  template <class Fragment>
  __device__ __forceinline__ void request_ahead(Row row, const Rows& rows,
                                                const Fragment& fragment) const {
    if (rows.broadcast()) return;
    prefetch_l2(row_ahead<typename Fragment::Int>(row, rows), fragment);
  }

 private:
  std::uint32_t first_wave_ = 0;
  std::uint32_t distance_ = 0;
  std::uint32_t first_prefetcher_ = 0;
  std::uint32_t prefetchers_ = 0;
};

/// Prefetches a thread's row fragments into L1 without tying up registers. These are real loads, so
/// they must come after pdl_wait(), and the thread must call cp_async_wait_all() before it exits.
///
/// The method is a cp.async of one word from each 32-byte sector to shared memory that is never
/// read. ptxas would delete a plain load whose result is unused, and on an H100 prefetch.global.L1
/// is slower than no prefetch at all.
class L1Warmer {
 public:
  /// `discarded` points to smem_bytes() of shared memory that the copies may overwrite.
  __device__ explicit L1Warmer(std::uint32_t* discarded)
      : slot_(discarded + threadIdx.y * blockDim.x + threadIdx.x) {}

  static std::size_t smem_bytes(int rows, int packs, dim3 block) {
    return rows * packs * block.x * block.y * sizeof(std::uint32_t);
  }

  template <class T>
  __device__ __forceinline__ void warm(const Row& row, const AlignedPackCoord<T>& where) {
    cp_async_4(slot_, row.data + where.column * element_bytes(row));
    slot_ += blockDim.x * blockDim.y;
  }

  /// Does nothing for an absent row.
  template <class T, int kPacks>
  __device__ __forceinline__ void warm(const Row& row, const RowFragment<T, kPacks>& fragment) {
    if (row) fragment.for_each([&](const AlignedPackCoord<T>& where) { warm(row, where); });
  }

 private:
  std::uint32_t* slot_;
};

}  // namespace spotweld::gpu
