// Hopper's Tensor Memory Accelerator (TMA), which copies boxes (2-D tiles) of a matrix between
// global and shared memory asynchronously. A single thread issues each copy.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>

#include "core/matrix.hpp"
#include "gpu/rows/team.hpp"
#include "gpu/sm90/barrier.cuh"
#include "spotweld/api.hpp"

namespace spotweld::gpu {

/// The shape of the tile that one TMA instruction copies.
struct Box {
  int rows;
  int columns;  ///< A row must take 32, 64 or 128 bytes, which selects the swizzle.
};

/// The TMA descriptor of a row-major matrix. A kernel must receive it in a __grid_constant__
/// parameter. Loads fill out-of-bounds elements with zeros, and stores skip them. In smem a box has
/// the layout of swizzled().
class TensorMap {
 public:
  /// TMA coordinates are signed 32-bit. The margin leaves room for a box that overhangs the edge.
  static constexpr std::int64_t kMaxExtent = (std::int64_t{1} << 31) - (1 << 16);
  static constexpr std::int64_t kMaxStrideBytes = (std::int64_t{1} << 40) - 1;

  TensorMap() = default;
  /// `data` and `stride_bytes` must be multiples of 16, and `element_bytes` must be 1 or 2.
  SPOTWELD_API TensorMap(void* data, int element_bytes, std::int64_t rows, std::int64_t columns,
                         std::int64_t stride_bytes, Box box);
  /// Describes a 2-D grid of 16-bit matrices, such as one for each head of each sequence. `extents`
  /// and `rows.stride_bytes` begin with the grid's x axis, then the row, then its y axis.
  /// suits_tma() must hold.
  TensorMap(const Rows& rows, const RowIndex& extents, std::int64_t columns, Box box);

  /// Prefetches the descriptor itself, which shortens the first copy.
  __device__ __forceinline__ void prefetch_descriptor() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this));
  }

  /// Prefetches the box at (`row`, `column`) into L2.
  __device__ __forceinline__ void prefetch_l2(int row, int column) const {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(this),
                 "r"(column), "r"(row));
  }

  /// Starts to load the box at (`row`, `column`) into `smem`. Its bytes count toward `barrier`.
  __device__ __forceinline__ void load(unsigned smem, int row, int column,
                                       Mbarrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3}], [%4];" ::"r"(smem),
        "l"(this), "r"(column), "r"(row), "r"(smem_address(&barrier))
        : "memory");
  }

  /// The form of load() for a box that no other CTA reads, which L2 then evicts first. Any cache
  /// hint keeps L2 from serving several SMs' requests for one line together.
  __device__ __forceinline__ void load_streamed(unsigned smem, int row, int column,
                                                Mbarrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(smem),
        "l"(this), "r"(column), "r"(row), "r"(smem_address(&barrier)), "l"(evict_first())
        : "memory");
  }

  /// The form of load() for matrix (`x`, `y`) of a grid of matrices.
  __device__ __forceinline__ void load(unsigned smem, int x, int y, int row, int column,
                                       Mbarrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(smem),
        "l"(this), "r"(column), "r"(x), "r"(row), "r"(y), "r"(smem_address(&barrier))
        : "memory");
  }

  /// Like load(), but one read of L2 delivers the box to every CTA whose bit is set in `cta_mask`.
  /// Each of them receives it at the same smem offset, and on its own copy of `barrier`.
  __device__ __forceinline__ void multicast(unsigned smem, int row, int column, Mbarrier& barrier,
                                            std::uint16_t cta_mask) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(smem),
        "l"(this), "r"(column), "r"(row), "r"(smem_address(&barrier)), "h"(cta_mask)
        : "memory");
  }

  /// Starts to store a box from `smem`. The threads that wrote it must have called
  /// tma_store_fence().
  __device__ __forceinline__ void store(unsigned smem, int row, int column) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(this),
        "r"(column), "r"(row), "r"(smem)
        : "memory");
  }

 private:
  CUtensorMap map_;
};

/// True if TMA can address a matrix: its rows must be contiguous, 16-byte aligned, in ascending
/// order without overlap, and within the descriptor's limits.
inline bool suits_tma(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
  const std::int64_t row_bytes = columns * size_of(matrix.first.dtype);
  return matrix.aligned_to(kPackBytes) && columns > 0 &&
         std::max(rows, columns) <= TensorMap::kMaxExtent &&
         (rows == 1 ||
          (row_bytes <= matrix.stride_bytes && matrix.stride_bytes <= TensorMap::kMaxStrideBytes));
}

/// True if TMA can address a grid of matrices, whose `extents` are in the order of its strides.
inline bool suits_tma(const Rows& rows, const RowIndex& extents) {
  for (int axis = 0; axis < kRowAxes; ++axis) {
    const std::int64_t extent = extents.along[axis], stride = rows.stride_bytes[axis];
    if (extent < 1 || extent > TensorMap::kMaxExtent) return false;
    if (extent > 1 && (stride <= 0 || stride > TensorMap::kMaxStrideBytes)) return false;
  }
  return rows.aligned_to(kPackBytes);
}

/// Makes the descriptor of a matrix for which suits_tma() holds.
inline TensorMap tensor_map(const Matrix& matrix, std::int64_t rows, std::int64_t columns,
                            Box box) {
  const int bytes = size_of(matrix.first.dtype);
  const std::int64_t stride =
      rows == 1 ? round_up(columns * bytes, kPackBytes) : matrix.stride_bytes;
  return {matrix.first.data, bytes, rows, columns, stride, box};
}

/// Starts to load contiguous bytes, which needs no descriptor. Both addresses and `bytes` must be
/// multiples of 16. The bytes count toward `barrier`.
__device__ __forceinline__ void tma_load_bytes(unsigned smem, const void* global, unsigned bytes,
                                               Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(smem),
      "l"(global), "r"(bytes), "r"(smem_address(&barrier))
      : "memory");
}

/// Commits the TMA stores that this thread has started since its last commit as one group.
__device__ __forceinline__ void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Returns true in one lane of the warp, always the same one. Unlike a test of the lane id, this
/// tells ptxas that a single thread issues the TMA instruction, so it emits no loop over the lanes.
__device__ __forceinline__ bool elect_one() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Makes this thread's writes to smem visible to TMA and WGMMA, which read through the async proxy.
__device__ __forceinline__ void tma_store_fence() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Waits until all but the newest kPending of this thread's store groups have finished reading
/// smem, which can then be reused. Their writes to global memory may still be in flight.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace spotweld::gpu
