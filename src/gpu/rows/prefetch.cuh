// Ways to get a row's data moving before the loads that need it.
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

/// Of a row of activations, weights or flags.
__device__ __forceinline__ unsigned element_bytes(const Row& row) {
  return row.dtype == DType::kFloat32 ? 4 : row.dtype == DType::kBool ? 1 : 2;
}

/// The block's part of a team asks L2 for columns of a row, if it is present and contiguous.
__device__ __forceinline__ void team_prefetch_l2(const Row& row, std::int64_t begin,
                                                 std::int64_t end) {
  constexpr int kLineBytes = 128;
  if (!row || row.step != 1) return;
#pragma unroll 1
  for (std::int64_t at = begin * element_bytes(row) + threadIdx.x * kLineBytes;
       at < end * element_bytes(row); at += blockDim.x * kLineBytes) {
    prefetch_l2(row.data + at);
  }
}

/// The thread asks L2 for its packs of a row, if that is present.
template <class T, int kPacks, template <class> class Where>
__device__ __forceinline__ void prefetch_l2(const Row& row,
                                            const RowFragment<T, kPacks, Where>& fragment) {
  if (!row || (std::is_same_v<Where<T>, AnyPack<T>> && row.step != 1)) return;
  fragment.for_each([&](const Where<T>& where) {
    if (where.inside) prefetch_l2(row.data + where.column * element_bytes(row));
  });
}

/// Which blocks of a launch request rows from L2 ahead of their loads. Without a lead, the rows on
/// an SM keep too few bytes in flight while they are being reduced.
class PrefetchPlan {
 public:
  /// The best on an H100. With 10 MB, lines are evicted before they are used.
  static constexpr int kLeadBytes = 4'000'000;

  PrefetchPlan() = default;

  /// The first wave is about `resident_threads` on each SM.
  PrefetchPlan(const LaunchShape& shape, const Queue& queue, unsigned resident_threads = 1024)
      : first_wave_(queue.sm_count() * resident_threads /
                    (shape.block.x * shape.block.y * shape.grid.y)) {}

  /// Has each team request the row `distance` after its own, if that exists and is not in the first
  /// wave. `blocks` cover the rows in order, `rows_in_block` at a time.
  void lead_by(std::int64_t distance, std::int64_t rows, std::int64_t blocks, int rows_in_block) {
    if (distance == 0 || distance >= rows) return;
    const std::int64_t blocks_in_row = blocks / ceil_div(rows, rows_in_block);
    const std::int64_t end = (rows - distance) / rows_in_block * blocks_in_row;
    distance_ = distance;
    first_leader_ =
        std::clamp<std::int64_t>(first_wave_ - distance / rows_in_block * blocks_in_row, 0, end);
    leaders_ = end - first_leader_;
  }

  /// The same for a row kernel that reads `inputs`, to stay `bytes` ahead.
  void lead_by_bytes(std::int64_t bytes, std::initializer_list<const Rows*> inputs,
                     const RowGrid& grid, const LaunchShape& shape) {
    std::int64_t row_bytes = 0;
    for (const Rows* rows : inputs) {
      if (rows->broadcast()) continue;
      if (!rows->evenly_spaced(grid)) return;
      row_bytes += grid.width * size_of(rows->first.dtype);
    }
    if (row_bytes != 0) lead_by(bytes / row_bytes, grid.rows, shape.grid.x, shape.block.y);
  }

  /// These blocks start together, on cold caches, and perhaps while the previous kernel still runs.
  /// They request their own rows before they wait for it.
  __device__ bool in_first_wave() const { return blockIdx.x < first_wave_; }
  __device__ bool leads() const { return blockIdx.x - first_leader_ < leaders_; }
  __device__ std::uint32_t distance() const { return distance_; }

  /// For a block that leads(). `row` is the team's own, among `rows`.
  template <class RowFragment>
  __device__ __forceinline__ void request_ahead(Row row, const Rows& rows,
                                                const RowFragment& fragment) const {
    if (rows.broadcast()) return;
    row.data +=
        std::int64_t{distance_} * static_cast<typename RowFragment::Int>(rows.stride_bytes[0]);
    prefetch_l2(row, fragment);
  }

 private:
  std::uint32_t first_wave_ = 0;
  std::uint32_t distance_ = 0;
  std::uint32_t first_leader_ = 0;
  std::uint32_t leaders_ = 0;
};

/// Brings a thread's fragments of rows into L1, and holds no register meanwhile. These are loads,
/// so they belong after pdl_wait(), and need cp_async_wait_all() before the thread exits.
///
/// It copies a word of each 32-byte sector to shared memory that nobody reads. The assembler would
/// remove a plain load with no use, and on an H100 prefetch.global.L1 is slower than no prefetch.
class L1Warmer {
 public:
  /// `discarded` is shared memory of shared_bytes().
  __device__ explicit L1Warmer(std::uint32_t* discarded)
      : slot_(discarded + threadIdx.y * blockDim.x + threadIdx.x) {}

  static std::size_t shared_bytes(int rows, int packs, dim3 block) {
    return rows * packs * block.x * block.y * sizeof(std::uint32_t);
  }

  template <class T>
  __device__ __forceinline__ void warm(const Row& row, const WholePack<T>& where) {
    cp_async_4(slot_, row.data + where.column * element_bytes(row));
    slot_ += blockDim.x * blockDim.y;
  }

  /// Does nothing for an absent row.
  template <class T, int kPacks>
  __device__ __forceinline__ void warm(const Row& row, const RowFragment<T, kPacks>& fragment) {
    if (row) fragment.for_each([&](const WholePack<T>& where) { warm(row, where); });
  }

 private:
  std::uint32_t* slot_;
};

}  // namespace spotweld::gpu
