// out = epilogue(x @ weight^T) on mma.sync, for any GPU since SM80 and operands of any layout.
//
// A block has a 128 x 128 tile of the output, and each of its four warps a quarter. The operands
// pass through a ring of stages in shared memory, 64 values of K at a time, by asynchronous copies
// where their rows are aligned.
#include "gemm/epilogue.cuh"
#include "gemm/linear_kernels.hpp"
#include "gemm/tile_order.hpp"
#include "gpu/access.cuh"
#include "gpu/launch.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

constexpr int kSide = 128;
constexpr int kWarpSide = 64;
constexpr int kThreads = 128;
constexpr int kStages = 3;
constexpr int kPanelBytes = kSide * kStepBytes;
constexpr int kStageBytes = 2 * kPanelBytes;
constexpr int kSharedBytes = kStages * kStageBytes;
constexpr int kSums = kWarpSide * kWarpSide / kWarpSize;

struct Params : LinearParams {
  TileOrder order;
};

/// Fills one operand's half of each stage. A thread has one pack of every 16th line.
template <class T>
class PanelLoader {
 public:
  __device__ PanelLoader(const Matrix& matrix, std::int64_t first_row, std::int64_t rows)
      : matrix_(matrix),
        row_(first_row + threadIdx.x / kPacksInLine),
        rows_(rows),
        plain_(matrix.aligned_to(kPackBytes) && first_row + kSide <= rows) {}

  __device__ __forceinline__ void load(std::byte* panel, std::int64_t step, std::int64_t k) const {
    constexpr int kStepColumns = kStepBytes / sizeof(T);
    const std::int64_t column = step * kStepColumns + threadIdx.x % kPacksInLine * kPackSize<T>;
    auto* packs = reinterpret_cast<uint4*>(panel + swizzled<kStepBytes>(threadIdx.x * kPackBytes));
    if (plain_ && (step + 1) * kStepColumns <= k) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        copy_pack_async(packs + turn * kThreads,
                        matrix_[row_ + turn * kLinesInTurn].template as<T>() + column);
      }
      return;
    }
    const AnyPack<T> where(column, k);
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) {
      const std::int64_t index = row_ + turn * kLinesInTurn;
      const Row row = matrix_[index];
      if (index >= rows_) break;  // Whatever is left there makes sums that are dropped.
      if (where.is_one_access(row, kPackBytes)) {
        copy_pack_async(packs + turn * kThreads, row.as<T>() + column);
      } else {
        packs[turn * kThreads] = load_pack<T>(row, where).bits;
      }
    }
  }

 private:
  static constexpr int kPacksInLine = kStepBytes / kPackBytes;
  static constexpr int kLinesInTurn = kThreads / kPacksInLine;
  static constexpr int kTurns = kSide / kLinesInTurn;

  const Matrix& matrix_;
  std::int64_t row_, rows_;
  bool plain_;
};

/// Adds a stage's products to the sums of the warp whose quarter starts at `row` and `column`.
template <class T>
__device__ __forceinline__ void multiply(unsigned stage, unsigned row, unsigned column,
                                         Floats<kSums>& sums) {
  constexpr int kStrips = kWarpSide / kMmaRows;
  const unsigned lane = this_lane();
  const unsigned x_offset = (row + lane % 16) * kStepBytes + lane / 16 * kPackBytes;
  const unsigned weight_offset =
      kPanelBytes + (column + lane / 16 * 8 + lane % 8) * kStepBytes + lane / 8 % 2 * kPackBytes;
#pragma unroll
  for (int depth = 0; depth < kStepBytes; depth += 2 * kPackBytes) {
    uint4 x[kStrips], weight[kStrips];
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const unsigned strip = stage + i * kMmaRows * kStepBytes;
      x[i] = load_matrices(strip + swizzled<kStepBytes>(x_offset + depth));
      weight[i] = load_matrices(strip + swizzled<kStepBytes>(weight_offset + depth));
    }
#pragma unroll
    for (int i = 0; i < kStrips * kStrips; ++i) {
      const uint4& w = weight[i % kStrips];
      mma<T>(sums.lane + 8 * i, x[i / kStrips], {w.x, w.y});
      mma<T>(sums.lane + 8 * i + 4, x[i / kStrips], {w.z, w.w});
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) portable_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte stages[];
  const auto [m, n, k] = p.shape;
  const TileIndex tile = p.order[blockIdx.x];
  const std::int64_t first_row = std::int64_t{tile.row} * kSide;
  const std::int64_t first_column = std::int64_t{tile.column} * kSide;
  const unsigned row = this_warp() / 2 * kWarpSide;
  const unsigned column = this_warp() % 2 * kWarpSide;
  const PanelLoader<T> x(p.x, first_row, m);
  const PanelLoader<T> weight(p.weight, first_column, n);
  const std::int64_t steps = ceil_div(k * std::int64_t{sizeof(T)}, kStepBytes);
  wait_for_predecessor();

  // The first turns only load. After them, a turn refills the stage that the one before it read.
  Floats<kSums> sums = {};
  int stage = 0;
#pragma unroll 1
  for (std::int64_t step = 0; step < steps + kStages - 1; ++step) {
    wait_for_copy_groups<kStages - 2>();
    __syncthreads();
    if (step < steps) {
      x.load(stages + stage * kStageBytes, step, k);
      weight.load(stages + stage * kStageBytes + kPanelBytes, step, k);
    }
    commit_copies();
    stage = stage + 1 == kStages ? 0 : stage + 1;
    if (step >= kStages - 1) {
      multiply<T>(shared_address(stages) + stage * kStageBytes, row, column, sums);
    }
  }

  __syncthreads();
  finish_warp<T>(p.epilogue, p.shape,
                 WarpOrigin<kWarpSide, kMmaRows>{first_row + row, first_column + column}, sums,
                 reinterpret_cast<Patch*>(stages) + 2 * this_warp());
}

}  // namespace

void linear_portable(const LinearParams& p, const Queue& queue) {
  constexpr int kBandTiles = 16;
  const TileOrder order(ceil_div(p.shape.m, kSide), ceil_div(p.shape.n, kSide), kBandTiles);
  with_half_dtype(p.x.first.dtype, [&]<class T> {
    launch(portable_kernel<T>,
           {.grid = order.size(),
            .block = kThreads,
            .shared_bytes = kSharedBytes,
            .max_shared_bytes = kSharedBytes},
           queue, Params{p, order});
  });
}

}  // namespace spotweld::gemm
