// The scales of one k-tile of the Hopper FP8 matmul, as the consumers read them from smem.
//
// A slice is a run of a tile's columns that always lies within one block of the weight. A scale
// loader calls write() with the scales of every 32nd row of x, from its lane's on, and with the
// weight's scale for slice i in lane i. Later lanes repeat the last slice.
//
// If has_column_scales(), the slices' scales are all 1, and a work tile's last stage has the
// weight's scale for each column. Otherwise `columns` takes no smem.
#pragma once

#include <numeric>

#include "gemm/scaled_params.hpp"
#include "gemm/schedule/tiles.hpp"
#include "gpu/fragment.cuh"

namespace spotweld::gemm {

using gpu::Floats;

template <Tile kTile>
struct alignas(16) StageScales {
  static constexpr int kSliceColumns = std::gcd(kTile.columns, kGroupColumns);
  static constexpr int kSlices = kTile.columns / kSliceColumns;

  float slices[8];
  float rows[kTile.rows];
  float columns[kTile.columns];

  template <int N>
  __device__ __forceinline__ void write(const Floats<N>& row_scales, float slice_scale) {
    const unsigned lane = gpu::lane_id();
#pragma unroll
    for (int i = 0; i < N; ++i) rows[32 * i + lane] = row_scales[i];
    if (lane < kSlices) slices[lane] = slice_scale;
  }

  /// The products of the two operands' scales: for each slice, those of a lane's two rows.
  using Factors = Floats<2 * kSlices>;

  __device__ __forceinline__ Factors factors(unsigned row) const {
    return Factors::from([&](int i) { return rows[row + i % 2 * 8] * slices[i / 2]; });
  }

  /// The factor for element `index` of a lane's accumulator.
  __device__ __forceinline__ static float factor_of(const Factors& factors, int index) {
    return factors[2 * index / kSliceColumns * 2 + gpu::row_of(index)];
  }

  /// The column scale for each element of a lane's accumulator.
  __device__ __forceinline__ auto column_factors() const {
    const auto* pairs = reinterpret_cast<const float2*>(columns) + gpu::lane_id() % 4;
    return Floats<kTile.columns / 2>::from([&](int i) {
      const float2 pair = pairs[i / 4 * 4];
      return i % 2 ? pair.y : pair.x;
    });
  }
};

/// A transposed tile is one slice, and a lane has a quarter of all its rows. So the scale loader
/// multiplies the two scales, and puts each lane's factors side by side.
template <Tile kTile>
requires(kTile.transposed) struct alignas(16) StageScales<kTile> {
  static constexpr int kSliceColumns = kTile.columns, kSlices = 1;
  static_assert(kGroupColumns % kTile.columns == 0 && kTile.rows % gpu::kWarpSize == 0);

  float4 products[kTile.rows / 16][4];  ///< For every 16 rows, the factors of each lane of a quad.
  float columns[kTile.columns];

  template <int N>
  __device__ __forceinline__ void write(const Floats<N>& row_scales, float slice_scale) {
    const unsigned lane = gpu::lane_id();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float4& four = products[2 * i + lane / 16][lane / 2 % 4];
      reinterpret_cast<float*>(&four)[lane / 8 % 2 * 2 + lane % 2] = row_scales[i] * slice_scale;
    }
  }

  /// A lane's factors for the first kRows rows.
  template <int kRows>
  __device__ __forceinline__ auto factors() const {
    Floats<4 * ceil_div(kRows, 16)> result;
#pragma unroll
    for (int i = 0; i < ceil_div(kRows, 16); ++i) {
      const float4 four = products[i][gpu::lane_id() % 4];
      result.data[4 * i] = four.x, result.data[4 * i + 1] = four.y;
      result.data[4 * i + 2] = four.z, result.data[4 * i + 3] = four.w;
    }
    return result;
  }

  template <int N>
  __device__ __forceinline__ static float factor_of(const Floats<N>& factors, int index) {
    return factors[index / 4 * 2 + index % 2];
  }

  __device__ __forceinline__ auto column_factors() const {
    const float* own = columns + gpu::warp_id() * gpu::kMmaRows + gpu::lane_id() / 4;
    return Floats<kTile.wgmma_registers()>::from([&](int i) { return own[gpu::row_of(i) * 8]; });
  }
};

}  // namespace spotweld::gemm
