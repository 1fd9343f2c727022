// The general path from tensor-core accumulators to an Output. In an accumulator a lane holds pairs
// of columns, so the values are transposed through smem until it holds 8 neighbouring columns.
#pragma once

#include <cstdint>
#include <functional>

#include "gemm/epilogue/epilogue.cuh"
#include "gpu/mma.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

/// An FP32 tile in smem, kColumns wide and any multiple of 16 rows high. A warp writes it in the
/// accumulator's layout, and reads it back with 8 neighbouring columns in each lane.
template <int kColumns>
class StagingTile {
 public:
  /// The width of the fragment that write() takes, which is four 16 x 8 MMA tiles.
  static constexpr int kFragmentColumns = 32;

  /// The position in the tile of the 8 values that a lane reads.
  struct Coord {
    unsigned row, column;
  };

  /// How many reads by a warp cover the first `rows`, if each takes kWidth columns of a row
  /// together.
  template <int kWidth>
  __device__ static int iterations(int rows) {
    return ceil_div(rows, 8 * gpu::kWarpSize / kWidth) * (kColumns / kWidth);
  }

  template <int kWidth>
  __device__ static Coord lane_coord(unsigned iteration) {
    constexpr unsigned kSubtilesN = kColumns / kWidth, kLanes = kWidth / 8;
    return {iteration / kSubtilesN * (gpu::kWarpSize / kLanes) + gpu::lane_id() / kLanes,
            iteration % kSubtilesN * kWidth + gpu::lane_id() % kLanes * 8};
  }

  __device__ explicit StagingTile(void* smem) : patches_(static_cast<Patch*>(smem)) {}

  __device__ __forceinline__ void write(unsigned row, unsigned column,
                                        const Floats<16>& acc) const {
    const unsigned lane = gpu::lane_id(), half = lane / 2 % 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float4& four = patch(row + i % 2 * 8, column)[half][slot(lane / 4, i / 2, half)];
      reinterpret_cast<float2*>(&four)[lane % 2] = {acc[2 * i + 1], acc[2 * i]};
    }
  }

  /// The form of write() for an accumulator that holds the tile's transpose. Its fragment covers
  /// kFragmentColumns rows of the tile, and 16 columns.
  __device__ __forceinline__ void write_transposed(unsigned row, unsigned column,
                                                   const Floats<16>& acc) const {
    const unsigned lane = gpu::lane_id(), half = lane / 16;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const unsigned octet = column / 8 % 4 + i / 2 % 2;
      float4& four = patch(row + i / 4 * 8, column)[half][slot(lane % 4 * 2 + i % 2, octet, half)];
      reinterpret_cast<float*>(&four)[lane / 4 % 4 ^ 1] = acc[i];
    }
  }

  /// `load(four)` may fetch four values from another CTA's tile instead.
  template <class Load = std::identity>
  __device__ __forceinline__ Floats<8> read(Coord at, Load load = {}) const {
    const float4 low = load(four_at(at, 0)), high = load(four_at(at, 1));
    return {low.y, low.x, low.w, low.z, high.y, high.x, high.w, high.z};
  }

  /// Overwrites what read() returns.
  __device__ __forceinline__ void replace(Coord at, const Floats<8>& y) const {
    four_at(at, 0) = {y[1], y[0], y[3], y[2]};
    four_at(at, 1) = {y[5], y[4], y[7], y[6]};
  }

 private:
  /// 8 rows by 32 columns, swizzled so that neither write() nor read() has a bank conflict.
  /// Neighbouring columns trade places. An 8-byte store needs an even and an odd register, so that
  /// keeps an FP8 accumulator out of the register banks of its partial (sm90/scaled_sm90.cuh).
  using Patch = float4[2][gpu::kWarpSize];

  __device__ static unsigned slot(unsigned row, unsigned octet, unsigned half) {
    return 4 * row + (octet ^ half ^ (row & 2));
  }
  __device__ float4& four_at(Coord at, unsigned half) const {
    return patch(at.row, at.column)[half][slot(at.row % 8, at.column / 8 % 4, half)];
  }
  __device__ Patch& patch(unsigned row, unsigned column) const {
    return patches_[row / 8 * (kColumns / kFragmentColumns) + column / kFragmentColumns];
  }

  Patch* patches_;
};

/// Selects M elements of an accumulator by a run-time index, with a tree of branches, since
/// registers cannot be indexed. Loops over subtiles can then stay rolled, which makes an epilogue's
/// code several times smaller.
template <int M, int N, int kFirst = 0, int kCount = N / M>
__device__ __forceinline__ Floats<M> select_subtile(const Floats<N>& acc, int index) {
  if constexpr (kCount == 1) {
    return acc.template part<M>(kFirst).map([](float value) {
      asm volatile("" : "+f"(value));  // Forces a branch, and not a select over all subtiles.
      return value;
    });
  } else {
    constexpr int kHalf = kCount / 2;
    if (index < kFirst + kHalf) return select_subtile<M, N, kFirst, kHalf>(acc, index);
    return select_subtile<M, N, kFirst + kHalf, kCount - kHalf>(acc, index);
  }
}

/// Where a warp's accumulator lies in the output. It is made of fragments of 16 rows by kColumns,
/// which start kRowStride rows apart.
template <int kColumns, int kRowStride>
struct WarpOrigin {
  std::int64_t row, column;

  /// The origin of subtile `index`, where subtiles are 16 rows by kWidth, in row-major order.
  template <int kWidth>
  __device__ WarpOrigin of_subtile(unsigned index) const {
    constexpr unsigned kSubtilesN = kColumns / kWidth;
    return {row + index / kSubtilesN * kRowStride, column + index % kSubtilesN * kWidth};
  }
};

/// Passes a warp's accumulator to an Output, one subtile at a time. `staging` is smem for 16 x
/// Output::kWidth floats, which only this warp uses.
template <class Output, int N, class Origin>
__device__ __forceinline__ void store_through_smem(const Output& output, const Region& region,
                                                   Origin origin, const Floats<N>& acc,
                                                   void* staging) {
  constexpr int kWidth = Output::kWidth;
  const StagingTile<kWidth> staging_tile(staging);
#pragma unroll 1
  for (int subtile = 0; subtile < 2 * N / kWidth; ++subtile) {
    const Origin at = origin.template of_subtile<kWidth>(subtile);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < N / 16; ++i) {
      constexpr int kFragments = kWidth / staging_tile.kFragmentColumns;
      if (i / kFragments != subtile) continue;
      staging_tile.write(0, i % kFragments * staging_tile.kFragmentColumns,
                         acc.template part<16>(i));
    }
    __syncwarp();
#pragma unroll 1
    for (int iteration = 0; iteration < staging_tile.template iterations<kWidth>(gpu::kMmaRows);
         ++iteration) {
      const auto offset = staging_tile.template lane_coord<kWidth>(iteration);
      output(region, at.row + offset.row, at.column + offset.column, staging_tile.read(offset));
    }
  }
}

}  // namespace spotweld::gemm
