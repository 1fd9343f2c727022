// What the kernels for up to 16 rows share. They run at the speed of reading the weight.
//
// A block has one or two groups of 8 weight rows. Its warps take turns at spans of K, which go from
// memory straight into the operands of mma: the order of K within a span is free, as long as x and
// the weight agree on it. Then the warps' sums are added in their order.
//
// Each row of x is a row of the same mma, and only the number of warps decides what is added to
// what. So a row's bits depend neither on the other rows nor on how anything is aligned.
#pragma once

#include <cstdint>

#include "gemm/schedule/tiling.hpp"
#include "gpu/mma.cuh"
#include "gpu/rows/access.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::gemm {

/// Four lanes share a row, with a pack each.
inline constexpr int kSliceBytes = 4 * gpu::kPackBytes;
inline constexpr int kSlices = kSpanBytes / kSliceBytes;

/// For up to two groups, with padding against bank conflicts.
using WarpSums = float[gpu::kMmaRows][3 * gpu::kMmaColumns];

inline gpu::LaunchShape skinny_launch(const SkinnyPlan& plan, dim3 grid) {
  return {grid, dim3(plan.warps * gpu::kWarpSize), plan.warps * sizeof(WarpSums)};
}

/// A lane's packs of a slice of K.
template <int kGroups>
struct Slice {
  uint4 weights[kGroups];
  uint4 upper, lower;
};

/// How much of the rows a launch can take the fast way.
struct Streaming {
  std::int64_t packed_bytes;  ///< Whole spans that need no test, or none if a row is misaligned.
  int prefetched_rows;
  int prefetched_bytes = 32768;  ///< Of each. More would be evicted before their turn.

  Streaming(const SkinnyPlan& plan, std::int64_t row_bytes, bool aligned)
      : packed_bytes(aligned ? row_bytes / kSpanBytes * kSpanBytes : 0),
        prefetched_rows(plan.prefetched_rows) {}

  /// Asks L2 for some of the block's weight rows, which start at `first`, and for a row of x.
  template <class Layout>
  __device__ __forceinline__ void prefetch(const GemmShape& shape, const Layout& x,
                                           const Matrix& weight, std::int64_t first) const {
    if (threadIdx.x < prefetched_rows) prefetch_row(weight, first + threadIdx.x, shape.n);
    if (threadIdx.x == gpu::kWarpSize - 1) prefetch_row(x, blockIdx.x, shape.m);
  }

 private:
  template <class Layout>
  __device__ __forceinline__ void prefetch_row(const Layout& matrix, std::int64_t row,
                                               std::int64_t rows) const {
    if (row >= rows || packed_bytes == 0) return;
    gpu::prefetch_l2(matrix[row].data, min(packed_bytes, std::int64_t{prefetched_bytes}));
  }
};

/// The rows of T that a lane reads. Past the last row of an operand it repeats that row, and the
/// sums are dropped.
template <class T, int kGroups>
class LaneRows {
 public:
  template <class Layout>
  __device__ __forceinline__ LaneRows(const GemmShape& shape, const Layout& x, const Matrix& weight,
                                      std::int64_t first) {
    const std::int64_t row = gpu::lane_id() / 4;
    upper_ = x[min(row, shape.m - 1)];
    lower_ = x[min(row + 8, shape.m - 1)];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      weights_[group] = weight[min(first + group * gpu::kMmaColumns + row, shape.n - 1)];
    }
  }

  /// Of the span that starts at a byte below Streaming::packed_bytes.
  __device__ __forceinline__ Slice<kGroups> packed_slice(std::int64_t span, int index) const {
    const std::int64_t at = offset_of(span, index);
    Slice<kGroups> slice;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      slice.weights[group] = gpu::load_streamed(weights_[group].data + at);
    }
    slice.upper = *reinterpret_cast<const uint4*>(upper_.data + at);
    slice.lower = *reinterpret_cast<const uint4*>(lower_.data + at);
    return slice;
  }

  /// Of any span, with zeros past the `k` columns.
  __device__ __forceinline__ Slice<kGroups> any_slice(std::int64_t span, int index,
                                                      std::int64_t k) const {
    const gpu::AnyPack<T> where(offset_of(span, index) / sizeof(T), k);
    Slice<kGroups> slice{.upper = gpu::load_pack<T>(upper_, where).bits,
                         .lower = gpu::load_pack<T>(lower_, where).bits};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      slice.weights[group] = gpu::load_pack<T>(weights_[group], where).bits;
    }
    return slice;
  }

 private:
  __device__ static std::int64_t offset_of(std::int64_t span, int index) {
    return span + gpu::lane_id() % 4 * gpu::kPackBytes + index * kSliceBytes;
  }

  Row upper_, lower_, weights_[kGroups];
};

/// Every thread of the block. Calls `take(row, column, total)` for each product of the first
/// `rows`.
template <int kGroups, class Take>
__device__ __forceinline__ void add_warps(const float (&sums)[kGroups][4], int rows, Take take) {
  using namespace gpu;
  constexpr int kColumns = kGroups * kMmaColumns;
  extern __shared__ WarpSums partial[];
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    float* line = partial[warp_id()][lane_id() / 4 + i % 2 * 8];
    *reinterpret_cast<float2*>(line + i / 2 * kMmaColumns + lane_id() % 4 * 2) = {
        sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
  }
  __syncthreads();
  for (unsigned i = threadIdx.x; i < rows * kColumns; i += blockDim.x) {
    float total = 0;
#pragma unroll 4
    for (unsigned warp = 0; warp < warps_in_block(); ++warp) {
      total += partial[warp][i / kColumns][i % kColumns];
    }
    take(i / kColumns, i % kColumns, total);
  }
}

}  // namespace spotweld::gemm
