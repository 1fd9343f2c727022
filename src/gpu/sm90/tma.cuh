// Hopper's TMA, which moves boxes of a matrix between global and shared memory.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>

#include "core/matrix.hpp"
#include "gpu/rows/team.hpp"
#include "gpu/sm90/barrier.cuh"
#include "spotweld/api.hpp"

namespace spotweld::gpu {

struct Box {
  int rows;
  int columns;  ///< 32, 64 or 128 bytes of them.
};

/// Describes a matrix to the engine. It must be in a __grid_constant__ parameter. Loads give zeros
/// outside the matrix, and stores skip what is outside. In shared memory a box is swizzled().
class TensorMap {
 public:
  /// Coordinates are 32-bit and signed, and a box may hang over the edge.
  static constexpr std::int64_t kMaxExtent = (std::int64_t{1} << 31) - (1 << 16);
  static constexpr std::int64_t kMaxStrideBytes = (std::int64_t{1} << 40) - 1;

  TensorMap() = default;
  /// `data` and `stride_bytes` are multiples of 16. Elements have 1 or 2 bytes.
  SPOTWELD_API TensorMap(void* data, int element_bytes, std::int64_t rows, std::int64_t columns,
                         std::int64_t stride_bytes, Box box);

  /// Brings the description itself into the engine's cache.
  __device__ __forceinline__ void prefetch_descriptor() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this));
  }

  __device__ __forceinline__ void prefetch_l2(int row, int column) const {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(this),
                 "r"(column), "r"(row));
  }

  /// `landed` counts the box's bytes as they come.
  __device__ __forceinline__ void load(unsigned shared, int row, int column,
                                       Mbarrier& landed) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared),
        "l"(this), "r"(column), "r"(row), "r"(smem_address(&landed))
        : "memory");
  }

  /// The same for each block of the cluster whose bit is set, with one read of L2.
  __device__ __forceinline__ void multicast(unsigned shared, int row, int column, Mbarrier& landed,
                                            std::uint16_t blocks) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared),
        "l"(this), "r"(column), "r"(row), "r"(smem_address(&landed)), "h"(blocks)
        : "memory");
  }

  /// The threads that wrote the box must have called tma_store_fence().
  __device__ __forceinline__ void store(unsigned shared, int row, int column) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(this),
        "r"(column), "r"(row), "r"(shared)
        : "memory");
  }

 private:
  CUtensorMap map_;
};

/// The matrix must be contiguous along its rows, with those aligned and in order.
inline bool suits_tma(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
  const std::int64_t row_bytes = columns * size_of(matrix.first.dtype);
  return matrix.aligned_to(kPackBytes) && columns > 0 &&
         std::max(rows, columns) <= TensorMap::kMaxExtent &&
         (rows == 1 ||
          (row_bytes <= matrix.stride_bytes && matrix.stride_bytes <= TensorMap::kMaxStrideBytes));
}

inline TensorMap tensor_map(const Matrix& matrix, std::int64_t rows, std::int64_t columns,
                            Box box) {
  const int bytes = size_of(matrix.first.dtype);
  const std::int64_t stride =
      rows == 1 ? round_up(columns * bytes, kPackBytes) : matrix.stride_bytes;
  return {matrix.first.data, bytes, rows, columns, stride, box};
}

/// Makes one batch of this thread's stores since the last one.
__device__ __forceinline__ void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// True in one lane of the warp, always the same. The assembler then knows that a single thread
/// addresses the engine, and does not loop over the lanes.
__device__ __forceinline__ bool elect_one() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
}

/// Orders this thread's writes to shared memory before the engine's reads.
__device__ __forceinline__ void tma_store_fence() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Blocks until all but this thread's latest kPending stores have been read from shared memory.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace spotweld::gpu
