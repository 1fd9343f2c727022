// out = epilogue(x @ weight^T) for 16-bit operands of any layout, with mma.sync, on SM80 and later.
//
// A CTA computes a 128 x 128 tile, and each of its four warps 64 x 64 of it, in FP32 accumulators.
// The operands pass through a three-stage pipeline in swizzled smem, in k-tiles of 64 values.
// Aligned packs come by cp.async, and others by ordinary loads. The epilogue goes through a staging
// tile, and rounds once.
#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/linear_kernels.hpp"
#include "gemm/schedule/tile_order.hpp"
#include "gpu/rows/access.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

constexpr int kTileSize = 128;
constexpr int kWarpTileSize = 64;
constexpr int kThreads = 128;
constexpr int kStages = 3;
constexpr int kOperandBytes = kTileSize * kTileKBytes;
constexpr int kStageBytes = 2 * kOperandBytes;
constexpr int kSmemBytes = kStages * kStageBytes;
/// The number of MMAs along K in a k-tile.
constexpr int kMmasK = kTileKBytes / (2 * kPackBytes);
constexpr int kAccSize = kWarpTileSize * kWarpTileSize / kWarpSize;

template <class Batch>
struct Params {
  Batch batch;
  TileOrder order;
};

/// Loads one operand's half of each stage. A thread copies one pack of every 16th row.
template <class T>
class TileLoader {
 public:
  __device__ TileLoader(const Matrix& matrix, std::int64_t first_row, std::int64_t rows)
      : matrix_(matrix),
        row_(first_row + threadIdx.x / kPacksPerRow),
        rows_(rows),
        is_interior_(matrix.aligned_to(kPackBytes) && first_row + kTileSize <= rows) {}

  /// True if all the tile's rows are inside the operand, and aligned.
  __device__ bool is_interior() const { return is_interior_; }

  /// Issues one of the kMmasK slices of a k-tile's copies, with no branch. The tile must be
  /// interior, and the k-tile whole.
  __device__ __forceinline__ void load_slice(std::byte* tile, std::int64_t k_tile,
                                             int mma_k) const {
    constexpr int kPerSlice = kIterations / kMmasK;
    const std::byte* first = matrix_[row_].data + column_of(k_tile) * sizeof(T);
#pragma unroll
    for (int iteration = mma_k * kPerSlice; iteration < (mma_k + 1) * kPerSlice; ++iteration) {
      cp_async_16(pack_of(tile, iteration),
                  first + iteration * kRowsPerIteration * matrix_.stride_bytes);
    }
  }

  /// Issues all the copies of any k-tile, with zeros past column `k`.
  __device__ __forceinline__ void load(std::byte* tile, std::int64_t k_tile, std::int64_t k) const {
    const AnyPackCoord<T> where(column_of(k_tile), k);
#pragma unroll 1
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      const std::int64_t index = row_ + iteration * kRowsPerIteration;
      if (index >= rows_) break;  // Stale rows only affect outputs that are never stored.
      const Row row = matrix_[index];
      if (where.is_one_access(row, kPackBytes)) {
        cp_async_16(pack_of(tile, iteration), row.as<T>() + where.column);
      } else {
        *pack_of(tile, iteration) = load_pack<T>(row, where).bits;
      }
    }
  }

 private:
  static constexpr int kPacksPerRow = kTileKBytes / kPackBytes;
  static constexpr int kRowsPerIteration = kThreads / kPacksPerRow;
  static constexpr int kIterations = kTileSize / kRowsPerIteration;

  __device__ static std::int64_t column_of(std::int64_t k_tile) {
    return (k_tile * kPacksPerRow + threadIdx.x % kPacksPerRow) * kPackSize<T>;
  }
  __device__ static uint4* pack_of(std::byte* tile, int iteration) {
    return reinterpret_cast<uint4*>(tile + swizzled<kTileKBytes>(threadIdx.x * kPackBytes)) +
           iteration * kThreads;
  }

  const Matrix& matrix_;
  std::int64_t row_, rows_;
  bool is_interior_;
};

/// A warp's operand fragments for 16 values of K.
struct Fragments {
  static constexpr int kMmasM = kWarpTileSize / kMmaRows;

  uint4 x[kMmasM], weight[kMmasM];

  /// Loads the fragments of the warp that starts at `row` and `column` within the CTA's tile.
  __device__ __forceinline__ Fragments(unsigned stage, int mma_k, unsigned row, unsigned column) {
    const unsigned lane = lane_id();
    const auto at = [&](unsigned stage_row, unsigned pack) {
      return stage +
             swizzled<kTileKBytes>(stage_row * kTileKBytes + (2 * mma_k + pack) * kPackBytes);
    };
    const unsigned x_start = at(row + lane % 16, lane / 16);
    const unsigned weight_start = at(kTileSize + column + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kMmasM; ++i) {
      x[i] = ldmatrix_x4(x_start + i * kMmaRows * kTileKBytes);
      weight[i] = ldmatrix_x4(weight_start + i * kMmaRows * kTileKBytes);
    }
  }

  template <class T>
  __device__ __forceinline__ void accumulate(Floats<kAccSize>& acc) const {
#pragma unroll
    for (int i = 0; i < kMmasM * kMmasM; ++i) {
      const uint4& w = weight[i % kMmasM];
      mma<T>(acc.data + 8 * i, x[i / kMmasM], {w.x, w.y});
      mma<T>(acc.data + 8 * i + 4, x[i / kMmasM], {w.z, w.w});
    }
  }
};

template <class T, class Batch>
__global__ void __launch_bounds__(kThreads, 2)
    sm80_kernel(const __grid_constant__ Params<Batch> params) {
  const LinearParams& p = batch_entry(params.batch, blockIdx.z);
  extern __shared__ __align__(1024) std::byte stages[];
  const auto [m, n, k] = p.shape;
  const TileIndex tile = params.order[blockIdx.x];
  const std::int64_t first_row = std::int64_t{tile.row} * kTileSize;
  const std::int64_t first_column = std::int64_t{tile.column} * kTileSize;
  const unsigned row = warp_id() / 2 * kWarpTileSize;
  const unsigned column = warp_id() % 2 * kWarpTileSize;
  const TileLoader<T> x(p.x, first_row, m);
  const TileLoader<T> weight(p.weight, first_column, n);
  const std::int64_t k_tiles = ceil_div(k * std::int64_t{sizeof(T)}, kTileKBytes);
  pdl_wait();

  const auto load = [&](std::byte* stage, std::int64_t k_tile) {
    if (k_tile >= k_tiles) return;
    x.load(stage, k_tile, k);
    weight.load(stage + kOperandBytes, k_tile, k);
  };
#pragma unroll 1
  for (int k_tile = 0; k_tile < kStages - 1; ++k_tile) {
    load(stages + k_tile * kStageBytes, k_tile);
    cp_async_commit();
  }

  // Each iteration multiplies the current stage, and loads `next_k_tile` into the previous one.
  Floats<kAccSize> acc = {};
  int current = 0, previous = kStages - 1;
  const auto multiply = [&](auto refill) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
#pragma unroll
    for (int mma_k = 0; mma_k < kMmasK; ++mma_k) {
      const Fragments fragments(smem_address(stages) + current * kStageBytes, mma_k, row, column);
      refill(stages + previous * kStageBytes, mma_k);
      fragments.accumulate<T>(acc);
    }
    cp_async_commit();
    previous = current;
    current = current + 1 == kStages ? 0 : current + 1;
  };
  // The first loop spreads its copies among the MMAs, which pays only if they need no branch.
  const std::int64_t interior_k_tiles =
      x.is_interior() && weight.is_interior() ? k * sizeof(T) / kTileKBytes : 0;
  std::int64_t next_k_tile = kStages - 1;
#pragma unroll 1
  for (; next_k_tile < interior_k_tiles; ++next_k_tile) {
    multiply([&](std::byte* stage, int mma_k) {
      x.load_slice(stage, next_k_tile, mma_k);
      weight.load_slice(stage + kOperandBytes, next_k_tile, mma_k);
    });
  }
#pragma unroll 1
  for (; next_k_tile < k_tiles + kStages - 1; ++next_k_tile) {
    multiply([&](std::byte* stage, int mma_k) {
      if (mma_k == 0) load(stage, next_k_tile);
    });
  }

  __syncthreads();
  store_through_smem(PlainOutput<T>{p.epilogue}, {0, m, n},
                     WarpOrigin<kWarpTileSize, kMmaRows>{first_row + row, first_column + column},
                     acc, stages + warp_id() * (kSmemBytes / 4));
}

}  // namespace

template <class Batch>
void linear_sm80(const Batch& batch, const Queue& queue) {
  const LinearParams& p = batch_entry(batch, 0);
  constexpr int kBandTiles = 16;
  const TileOrder order(ceil_div(p.shape.m, kTileSize), ceil_div(p.shape.n, kTileSize), kBandTiles);
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(sm80_kernel<T, Batch>,
           {.grid = dim3(order.size(), 1, batch_size(batch)),
            .block = kThreads,
            .smem_bytes = kSmemBytes,
            .max_smem_bytes = kSmemBytes},
           queue, {batch, order});
  });
}

template void linear_sm80(const LinearParams&, const Queue&);
template void linear_sm80(const LinearBatch&, const Queue&);

}  // namespace spotweld::gemm
