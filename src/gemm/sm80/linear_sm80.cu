// out = epilogue(x @ weight^T) on mma.sync, for any GPU since SM80 and operands of any layout.
//
// A block has a 128 x 128 tile of the output, and each of its four warps a quarter. The operands
// pass through a ring of stages in shared memory, 64 values of K at a time, by asynchronous copies
// where their rows are aligned.
#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/linear_kernels.hpp"
#include "gemm/schedule/tile_order.hpp"
#include "gpu/rows/access.cuh"
#include "gpu/runtime/launch.cuh"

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
/// A step is as deep as this many mma.
constexpr int kParts = kStepBytes / (2 * kPackBytes);
constexpr int kSums = kWarpSide * kWarpSide / kWarpSize;

template <class Matmuls>
struct Params {
  Matmuls matmuls;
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

  /// Its rows all exist, and are aligned.
  __device__ bool plain() const { return plain_; }

  /// Starts a part of a whole step of a plain() panel, with no branch.
  __device__ __forceinline__ void load_part(std::byte* panel, std::int64_t step, int part) const {
    constexpr int kInPart = kTurns / kParts;
    const std::byte* first = matrix_[row_].data + column_of(step) * sizeof(T);
#pragma unroll
    for (int turn = part * kInPart; turn < (part + 1) * kInPart; ++turn) {
      cp_async_16(pack_of(panel, turn), first + turn * kLinesInTurn * matrix_.stride_bytes);
    }
  }

  /// Starts all of any step.
  __device__ __forceinline__ void load(std::byte* panel, std::int64_t step, std::int64_t k) const {
    const AnyPack<T> where(column_of(step), k);
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) {
      const std::int64_t index = row_ + turn * kLinesInTurn;
      if (index >= rows_) break;  // Whatever is left there makes sums that are dropped.
      const Row row = matrix_[index];
      if (where.is_one_access(row, kPackBytes)) {
        cp_async_16(pack_of(panel, turn), row.as<T>() + where.column);
      } else {
        *pack_of(panel, turn) = load_pack<T>(row, where).bits;
      }
    }
  }

 private:
  static constexpr int kPacksInLine = kStepBytes / kPackBytes;
  static constexpr int kLinesInTurn = kThreads / kPacksInLine;
  static constexpr int kTurns = kSide / kLinesInTurn;

  __device__ static std::int64_t column_of(std::int64_t step) {
    return (step * kPacksInLine + threadIdx.x % kPacksInLine) * kPackSize<T>;
  }
  __device__ static uint4* pack_of(std::byte* panel, int turn) {
    return reinterpret_cast<uint4*>(panel + swizzled<kStepBytes>(threadIdx.x * kPackBytes)) +
           turn * kThreads;
  }

  const Matrix& matrix_;
  std::int64_t row_, rows_;
  bool plain_;
};

/// A warp's operands for one part of a step.
struct Fragments {
  static constexpr int kStrips = kWarpSide / kMmaRows;

  uint4 x[kStrips], weight[kStrips];

  /// For the warp whose quarter starts at `row` and `column`.
  __device__ __forceinline__ Fragments(unsigned stage, int part, unsigned row, unsigned column) {
    const unsigned lane = lane_id();
    const auto at = [&](unsigned line, unsigned pack) {
      return stage + swizzled<kStepBytes>(line * kStepBytes + (2 * part + pack) * kPackBytes);
    };
    const unsigned x_start = at(row + lane % 16, lane / 16);
    const unsigned weight_start = at(kSide + column + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      x[i] = ldmatrix_x4(x_start + i * kMmaRows * kStepBytes);
      weight[i] = ldmatrix_x4(weight_start + i * kMmaRows * kStepBytes);
    }
  }

  template <class T>
  __device__ __forceinline__ void add_to(Floats<kSums>& sums) const {
#pragma unroll
    for (int i = 0; i < kStrips * kStrips; ++i) {
      const uint4& w = weight[i % kStrips];
      mma<T>(sums.data + 8 * i, x[i / kStrips], {w.x, w.y});
      mma<T>(sums.data + 8 * i + 4, x[i / kStrips], {w.z, w.w});
    }
  }
};

template <class T, class Matmuls>
__global__ void __launch_bounds__(kThreads, 2)
    portable_kernel(const __grid_constant__ Params<Matmuls> params) {
  const LinearParams& p = matmul_at(params.matmuls, blockIdx.z);
  extern __shared__ __align__(1024) std::byte stages[];
  const auto [m, n, k] = p.shape;
  const TileIndex tile = params.order[blockIdx.x];
  const std::int64_t first_row = std::int64_t{tile.row} * kSide;
  const std::int64_t first_column = std::int64_t{tile.column} * kSide;
  const unsigned row = warp_id() / 2 * kWarpSide;
  const unsigned column = warp_id() % 2 * kWarpSide;
  const PanelLoader<T> x(p.x, first_row, m);
  const PanelLoader<T> weight(p.weight, first_column, n);
  const std::int64_t steps = ceil_div(k * std::int64_t{sizeof(T)}, kStepBytes);
  pdl_wait();

  const auto load = [&](std::byte* stage, std::int64_t step) {
    if (step >= steps) return;
    x.load(stage, step, k);
    weight.load(stage + kPanelBytes, step, k);
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    load(stages + step * kStageBytes, step);
    cp_async_commit();
  }

  // A step refills the stage that the one before it read, for the step that is `ahead`.
  Floats<kSums> sums = {};
  int current = 0, spent = kStages - 1;
  const auto multiply = [&](auto refill_part) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Fragments fragments(smem_address(stages) + current * kStageBytes, part, row, column);
      refill_part(stages + spent * kStageBytes, part);
      fragments.add_to<T>(sums);
    }
    cp_async_commit();
    spent = current;
    current = current + 1 == kStages ? 0 : current + 1;
  };
  const std::int64_t plain_steps = x.plain() && weight.plain() ? k * sizeof(T) / kStepBytes : 0;
  std::int64_t ahead = kStages - 1;
#pragma unroll 1
  for (; ahead < plain_steps; ++ahead) {
    multiply([&](std::byte* stage, int part) {
      x.load_part(stage, ahead, part);
      weight.load_part(stage + kPanelBytes, ahead, part);
    });
  }
#pragma unroll 1
  for (; ahead < steps + kStages - 1; ++ahead) {
    multiply([&](std::byte* stage, int part) {
      if (part == 0) load(stage, ahead);
    });
  }

  __syncthreads();
  finish_warp(PlainOutput<T>{p.epilogue}, {0, m, n},
              WarpOrigin<kWarpSide, kMmaRows>{first_row + row, first_column + column}, sums,
              stages + warp_id() * (kSharedBytes / 4));
}

}  // namespace

template <class Matmuls>
void linear_sm80(const Matmuls& matmuls, const Queue& queue) {
  const LinearParams& p = matmul_at(matmuls, 0);
  constexpr int kBandTiles = 16;
  const TileOrder order(ceil_div(p.shape.m, kSide), ceil_div(p.shape.n, kSide), kBandTiles);
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(portable_kernel<T, Matmuls>,
           {.grid = dim3(order.size(), 1, count_of(matmuls)),
            .block = kThreads,
            .shared_bytes = kSharedBytes,
            .max_shared_bytes = kSharedBytes},
           queue, {matmuls, order});
  });
}

template void linear_sm80(const LinearParams&, const Queue&);
template void linear_sm80(const LinearStack&, const Queue&);

}  // namespace spotweld::gemm
