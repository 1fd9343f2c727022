// What the skinny matmuls share. "Skinny" means at most 16 rows of x, as in decoding, so that x is
// the M side of a single MMA and the kernel runs at the speed of reading the weight.
//
// A CTA takes one or two MMA tiles of 8 weight rows, and its warps split K: they take its 256-byte
// chunks in rotation. The operands go from global memory straight into mma.sync, with no smem and
// no shuffle. That works because the order of K within a chunk is free, as long as x and the weight
// agree on it. The warps' FP32 accumulators are then added through smem, in the order of the warps.
//
// Only the number of warps decides the order of the additions, and it follows from N, K, the size
// of a batch of matmuls and the GPU. So within one kernel, a row's bits depend neither on the other
// rows nor on alignment.
#pragma once

#include <cstdint>

#include "gemm/skinny/prefetch.cuh"
#include "gpu/mma.cuh"
#include "gpu/rows/access.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::gemm {

/// A slice is what a warp reads of each row with one load instruction: four lanes with a pack each.
inline constexpr int kSliceBytes = 4 * gpu::kPackBytes;
inline constexpr int kSlices = kSkinnyChunkBytes / kSliceBytes;

/// One warp's accumulators in smem: two MMA tiles, and padding against bank conflicts.
using WarpPartials = float[gpu::kMmaRows][3 * gpu::kMmaColumns];

/// These kernels need L1 for their loads in flight. If they inherited the carveout of an attention
/// kernel, a decoder's matmuls would take 8% longer.
inline gpu::LaunchShape skinny_launch(const SkinnyPlan& plan, dim3 grid) {
  return {.grid = grid,
          .block = dim3(plan.warps * gpu::kWarpSize),
          .smem_bytes = plan.warps * sizeof(WarpPartials),
          .carveout = 25};
}

/// A lane's packs of one slice. `upper` and `lower` are its two rows of x, 8 rows apart.
template <int kNTiles>
struct Slice {
  uint4 weights[kNTiles];
  uint4 upper, lower;
};

/// The bytes of a row that the fast loop reads: its whole chunks, which need no bounds check. There
/// are none if any row is misaligned.
inline std::int64_t aligned_bytes(std::int64_t row_bytes, bool is_aligned) {
  return is_aligned ? row_bytes / kSkinnyChunkBytes * kSkinnyChunkBytes : 0;
}

/// The rows that one lane reads. Past the end of an operand it repeats the last row, and those
/// results are never stored.
template <class T, int kNTiles>
class LaneRows {
 public:
  template <class Layout>
  __device__ __forceinline__ LaneRows(const GemmShape& shape, const Layout& x, const Matrix& weight,
                                      std::int64_t first_column) {
    const std::int64_t row = gpu::lane_id() / 4;
    upper_ = x[min(row, shape.m - 1)];
    lower_ = x[min(row + 8, shape.m - 1)];
#pragma unroll
    for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
      weights_[n_tile] = weight[min(first_column + n_tile * gpu::kMmaColumns + row, shape.n - 1)];
    }
  }

  /// Loads a slice of the chunk at byte offset `chunk`, which is below aligned_bytes(). Without
  /// kLower, rows 8 to 15 of x are zeros.
  template <bool kLower = true>
  __device__ __forceinline__ Slice<kNTiles> aligned_slice(std::int64_t chunk, int index) const {
    const std::int64_t at = offset_of(chunk, index);
    Slice<kNTiles> slice;
#pragma unroll
    for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
      slice.weights[n_tile] = gpu::load_streamed(weights_[n_tile].data + at);
    }
    slice.upper = *reinterpret_cast<const uint4*>(upper_.data + at);
    slice.lower = kLower ? *reinterpret_cast<const uint4*>(lower_.data + at) : uint4{};
    return slice;
  }

  /// Loads a slice of any chunk, at any alignment, with zeros past column `k`.
  __device__ __forceinline__ Slice<kNTiles> any_slice(std::int64_t chunk, int index,
                                                      std::int64_t k) const {
    const gpu::AnyPackCoord<T> where(offset_of(chunk, index) / sizeof(T), k);
    Slice<kNTiles> slice{.upper = gpu::load_pack<T>(upper_, where).bits,
                         .lower = gpu::load_pack<T>(lower_, where).bits};
#pragma unroll
    for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
      slice.weights[n_tile] = gpu::load_pack<T>(weights_[n_tile], where).bits;
    }
    return slice;
  }

 private:
  __device__ static std::int64_t offset_of(std::int64_t chunk, int index) {
    return chunk + gpu::lane_id() % 4 * gpu::kPackBytes + index * kSliceBytes;
  }

  Row upper_, lower_, weights_[kNTiles];
};

/// Adds up the warps' accumulators, and calls `emit(row, column, total)` for each element in the
/// first `rows` rows. Every thread of the CTA must call this.
template <int kNTiles, class Emit>
__device__ __forceinline__ void reduce_warps(const float (&acc)[kNTiles][4], int rows, Emit emit) {
  using namespace gpu;
  constexpr int kColumns = kNTiles * kMmaColumns;
  extern __shared__ WarpPartials partial[];
#pragma unroll
  for (int i = 0; i < 2 * kNTiles; ++i) {
    float* partial_row = partial[warp_id()][lane_id() / 4 + i % 2 * 8];
    *reinterpret_cast<float2*>(partial_row + i / 2 * kMmaColumns + lane_id() % 4 * 2) = {
        acc[i / 2][i % 2 * 2], acc[i / 2][i % 2 * 2 + 1]};
  }
  __syncthreads();
  for (unsigned i = threadIdx.x; i < rows * kColumns; i += blockDim.x) {
    float total = 0;
#pragma unroll 4
    for (unsigned warp = 0; warp < warps_in_cta(); ++warp) {
      total += partial[warp][i / kColumns][i % kColumns];
    }
    emit(i / kColumns, i % kColumns, total);
  }
}

}  // namespace spotweld::gemm
