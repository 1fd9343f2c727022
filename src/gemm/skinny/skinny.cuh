// What the skinny matmuls share. "Skinny" means at most 16 rows of x, as in decoding, so that the
// kernel runs at the speed of reading the weight.
//
// A CTA takes 8 to 16 weight rows, whichever number loads the SMs evenly. Its warps split K: they
// take its 256-byte chunks in rotation. The operands go from global memory straight into mma.sync,
// in tiles of 8 rows, with no smem and no shuffle. That works because the order of K within a chunk
// is free, as long as x and the weight agree on it. The warps' FP32 accumulators are then added
// through smem, in the order of the warps.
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

/// The part of a matmul that one CTA computes: its columns are `first_column` up to `shape.n`.
struct SkinnyPart {
  __device__ SkinnyPart(const GemmShape& whole, std::int64_t first_column, int columns)
      : shape{whole.m, min(first_column + columns, whole.n), whole.k}, first_column(first_column) {}

  GemmShape shape;
  std::int64_t first_column;
};

/// A lane's packs of one slice: one from each tile of the weight, and one from each tile of x.
template <int kNTiles, int kMTiles>
struct Slice {
  uint4 weights[kNTiles], x[kMTiles];
};

/// The bytes of a row that the fast loop reads: its whole chunks, which need no bounds check. There
/// are none if any row is misaligned.
inline std::int64_t aligned_bytes(std::int64_t row_bytes, bool is_aligned) {
  return is_aligned ? row_bytes / kSkinnyChunkBytes * kSkinnyChunkBytes : 0;
}

/// The rows that one lane reads. Past the end of an operand it repeats the last row, and those
/// results are never stored.
template <class T, int kNTiles, int kMTiles>
class LaneRows {
 public:
  using Packs = Slice<kNTiles, kMTiles>;

  template <class Layout>
  __device__ __forceinline__ LaneRows(const SkinnyPart& part, const Layout& x,
                                      const Matrix& weight) {
    // Left to itself, the compiler would compute these addresses after pdl_wait().
    const auto locate = [](const auto& operand, std::int64_t first_row, std::int64_t end_row) {
      Row row = operand[min(first_row + gpu::lane_id() / 4, end_row - 1)];
      row.data = static_cast<std::byte*>(gpu::materialize(row.data + lane_offset()));
      return row;
    };
#pragma unroll
    for (int i = 0; i < kNTiles; ++i)
      weights_[i] = locate(weight, part.first_column + 8 * i, part.shape.n);
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) x_[i] = locate(x, 8 * i, part.shape.m);
  }

  /// Loads a slice of the chunk at byte offset `chunk`, which is below aligned_bytes().
  __device__ __forceinline__ Packs aligned_slice(std::int64_t chunk, int index) const {
    const std::int64_t at = chunk + index * kSliceBytes;
    Packs slice;
#pragma unroll
    for (int i = 0; i < kNTiles; ++i) slice.weights[i] = gpu::load_streamed(weights_[i].data + at);
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) {
      __builtin_assume(__isGlobal(x_[i].data));  // materialize() hid that.
      slice.x[i] = *reinterpret_cast<const uint4*>(x_[i].data + at);
    }
    return slice;
  }

  /// Loads a slice of any chunk, at any alignment, with zeros past column `k`.
  __device__ __forceinline__ Packs any_slice(std::int64_t chunk, int index, std::int64_t k) const {
    const gpu::AnyPackCoord<T> where((chunk + index * kSliceBytes + lane_offset()) / sizeof(T), k);
    const auto load = [&](Row row) {
      row.data -= lane_offset();
      return gpu::load_pack<T>(row, where).bits;
    };
    Packs slice;
#pragma unroll
    for (int i = 0; i < kNTiles; ++i) slice.weights[i] = load(weights_[i]);
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) slice.x[i] = load(x_[i]);
    return slice;
  }

 private:
  __device__ static unsigned lane_offset() { return gpu::lane_id() % 4 * gpu::kPackBytes; }

  Row weights_[kNTiles], x_[kMTiles];  ///< Each starts at lane_offset().
};

/// Where a warp leaves its accumulators for reduce_warps(), indexed by row of x and then by column.
__device__ __forceinline__ WarpPartials& partials_of(unsigned warp) {
  extern __shared__ WarpPartials partials[];
  return partials[warp];
}

/// Adds up the warps' partials, and calls `emit(row, column, total)` for each element in the first
/// `rows` rows. Every thread of the CTA must call this.
template <int kNTiles, class Emit>
__device__ __forceinline__ void reduce_warps(int rows, Emit emit) {
  constexpr int kColumns = kNTiles * gpu::kMmaColumns;
  __syncthreads();
  for (unsigned i = threadIdx.x; i < rows * kColumns; i += blockDim.x) {
    float total = 0;
#pragma unroll 4
    for (unsigned warp = 0; warp < gpu::warps_in_cta(); ++warp) {
      total += partials_of(warp)[i / kColumns][i % kColumns];
    }
    emit(i / kColumns, i % kColumns, total);
  }
}

}  // namespace spotweld::gemm
