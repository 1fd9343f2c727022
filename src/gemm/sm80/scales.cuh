// The scales of the portable quantized matmul. Smem holds one for each of a tile's rows of `a`, and
// then one for each of its rows of `b`.
#pragma once

#include "gemm/scaled_params.hpp"
#include "gemm/schedule/group_order.cuh"
#include "gemm/sm80/mainloop.cuh"

namespace spotweld::gemm::sm80 {

struct ScaledInputs {
  GemmShape shape;
  ScaledMatrix a, b;
};

/// The row of scales that a thread loads. Rows past an operand's end repeat its last one.
template <TileConfig kTile>
struct ScaleRow {
  static_assert(kTile.m + kTile.n <= kTile.threads());

  __device__ ScaleRow(const ScaledInputs& p, const GroupTile& tile)
      : operand(threadIdx.x < kTile.m ? p.a : p.b),
        row(threadIdx.x < kTile.m
                ? p.a.scales_of(min(tile.first_row + threadIdx.x, tile.end_row - 1U))
                : p.b.scales_of(min(tile.column * kTile.n + threadIdx.x - kTile.m,
                                    static_cast<unsigned>(p.shape.n) - 1),
                                tile.expert)) {}

  const ScaledMatrix& operand;
  Row row;
};

/// The scales of the rows and columns in a lane's accumulator.
template <TileConfig kTile>
struct WarpScales {
  using Warp = WarpTile<kTile>;

  Floats<kTile.warp_m / 8> rows;
  Floats<kTile.warp_n / 4> columns;

  __device__ __forceinline__ static WarpScales read(const float* scales) {
    const float* rows = scales + Warp::row() + lane_id() / 4;
    const auto* pairs =
        reinterpret_cast<const float2*>(scales + kTile.m + Warp::column()) + lane_id() % 4;
    return {decltype(WarpScales::rows)::from([&](int i) { return rows[8 * i]; }),
            decltype(columns)::from([&](int i) {
              const float2 pair = pairs[i / 2 * 4];
              return i % 2 ? pair.y : pair.x;
            })};
  }

  /// The factor of each accumulator element.
  __device__ __forceinline__ typename Warp::Acc products() const {
    constexpr int kMmasN = kTile.warp_n / kMmaColumns;
    return Warp::Acc::from([&](int i) {
      return rows[i / 4 / kMmasN * 2 + i / 2 % 2] * columns[i / 4 % kMmasN * 2 + i % 2];
    });
  }
};

}  // namespace spotweld::gemm::sm80
