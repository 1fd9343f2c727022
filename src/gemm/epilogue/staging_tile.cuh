// How sums get from the tensor cores' accumulators, where a lane has pairs of columns, to an
// Output.
#pragma once

#include <cstdint>

#include "gemm/epilogue/epilogue.cuh"
#include "gpu/mma.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

/// In shared memory: strips of 16 rows by kColumns of sums. A warp writes them as its accumulators
/// hold them, and reads 8 neighbouring columns to a lane.
template <int kColumns>
class StagingTile {
 public:
  /// Of the four accumulators that write() takes.
  static constexpr int kPartColumns = 32;

  /// Where a lane's 8 sums are.
  struct Spot {
    unsigned row, column;
  };

  /// A warp reads the first `rows` in this many turns, with kWidth columns of a row together.
  template <int kWidth>
  __device__ static int turns(int rows) {
    return ceil_div(rows, 8 * gpu::kWarpSize / kWidth) * (kColumns / kWidth);
  }

  template <int kWidth>
  __device__ static Spot spot(unsigned turn) {
    constexpr unsigned kAcross = kColumns / kWidth, kLanes = kWidth / 8;
    return {turn / kAcross * (gpu::kWarpSize / kLanes) + gpu::lane_id() / kLanes,
            turn % kAcross * kWidth + gpu::lane_id() % kLanes * 8};
  }

  __device__ explicit StagingTile(void* memory) : patches_(static_cast<Patch*>(memory)) {}

  __device__ __forceinline__ void write(unsigned row, unsigned column,
                                        const Floats<16>& sums) const {
    const unsigned lane = gpu::lane_id(), half = lane / 2 % 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float4& four = patch(row + i % 2 * 8, column)[half][slot(lane / 4, i / 2, half)];
      reinterpret_cast<float2*>(&four)[lane % 2] = {sums[2 * i], sums[2 * i + 1]};
    }
  }

  __device__ __forceinline__ Floats<8> read(Spot at) const {
    const Patch& halves = patch(at.row, at.column);
    const float4 low = halves[0][slot(at.row % 8, at.column / 8 % 4, 0)];
    const float4 high = halves[1][slot(at.row % 8, at.column / 8 % 4, 1)];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

 private:
  /// 8 rows by 32 columns, in an order that gives neither access a bank conflict.
  using Patch = float4[2][gpu::kWarpSize];

  __device__ static unsigned slot(unsigned row, unsigned eight, unsigned half) {
    return 4 * row + (eight ^ half ^ (row & 2));
  }
  __device__ Patch& patch(unsigned row, unsigned column) const {
    return patches_[row / 8 * (kColumns / kPartColumns) + column / kPartColumns];
  }

  Patch* patches_;
};

/// Part number `index` of a thread's sums, where the index is not known at compile time. Loops over
/// the parts can then stay rolled, which makes an epilogue's code several times smaller.
template <int M, int N, int kFirst = 0, int kCount = N / M>
__device__ __forceinline__ Floats<M> pick(const Floats<N>& sums, int index) {
  if constexpr (kCount == 1) {
    return sums.template part<M>(kFirst).map([](float sum) {
      asm volatile("" : "+f"(sum));  // Makes this a branch, and not a select among all parts.
      return sum;
    });
  } else {
    constexpr int kHalf = kCount / 2;
    if (index < kFirst + kHalf) return pick<M, N, kFirst, kHalf>(sums, index);
    return pick<M, N, kFirst + kHalf, kCount - kHalf>(sums, index);
  }
}

/// Where a warp's sums are in the output: strips of 16 rows by kColumns, kStripStride rows apart.
template <int kColumns, int kStripStride>
struct WarpOrigin {
  std::int64_t row, column;

  /// Where part number `index` starts, of those that are kWidth columns wide.
  template <int kWidth>
  __device__ WarpOrigin of_part(unsigned index) const {
    constexpr unsigned kAcross = kColumns / kWidth;
    return {row + index / kAcross * kStripStride, column + index % kAcross * kWidth};
  }
};

/// Finishes a warp's accumulators, through 16 x Output::kWidth floats of `staging` of its own.
template <class Output, int N, class Origin>
__device__ __forceinline__ void finish_warp(const Output& output, const Region& region,
                                            Origin origin, const Floats<N>& sums, void* staging) {
  constexpr int kWidth = Output::kWidth;
  const StagingTile<kWidth> sheet(staging);
#pragma unroll 1
  for (int part = 0; part < 2 * N / kWidth; ++part) {
    const Origin at = origin.template of_part<kWidth>(part);
    const auto picked = pick<kWidth / 2>(sums, part);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWidth / sheet.kPartColumns; ++i) {
      sheet.write(0, i * sheet.kPartColumns, picked.template part<16>(i));
    }
    __syncwarp();
#pragma unroll 1
    for (int turn = 0; turn < sheet.template turns<kWidth>(gpu::kMmaRows); ++turn) {
      const auto spot = sheet.template spot<kWidth>(turn);
      output(region, at.row + spot.row, at.column + spot.column, sheet.read(spot));
    }
  }
}

}  // namespace spotweld::gemm
