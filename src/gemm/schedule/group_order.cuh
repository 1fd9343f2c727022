// The order of a grouped matmul's tiles. The groups' offsets are in device memory, so only the
// kernel can work it out.
#pragma once

#include <cstdint>

#include "gemm/scaled_params.hpp"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

struct GroupTile {
  int first_row, end_row;  ///< The tile's rows, clipped to its group.
  std::uint32_t column;    ///< Counted in tiles.
  int expert;
};

/// The groups come one after another. Each starts a new row of tiles, and is rasterized in bands as
/// in TileOrder, except that no band runs backward.
struct GroupOrder {
  int rows;  ///< The number of rows in the output.
  Groups groups;
  FastDivmod tile_m;   ///< Divides by the height of a tile.
  FastDivmod tiles_n;  ///< Divides by the number of tiles across the output.
  std::uint32_t band_rows;
};

/// Maps work ids to tiles with a warp-wide prefix sum over 128 groups at a time. It resumes where
/// the last search ended, so the ids must never decrease.
class GroupSearch {
 public:
  /// The whole warp calls this. It returns false if the id is past the last tile.
  __device__ __forceinline__ bool find(const GroupOrder& order, std::uint32_t work_id,
                                       GroupTile& tile) {
    // Row-major coordinates are enough to find the group. tile_of() then applies the bands.
    const auto [tile_row, tile_column] = order.tiles_n(work_id);
    for (; first_group_ < order.groups.count; first_group_ += kGroupsPerWarp) {
      std::uint32_t heights[kGroupsPerLane], total = 0;
#pragma unroll
      for (int i = 0; i < kGroupsPerLane; ++i) {
        const int group = first_group_ + gpu::lane_id() * kGroupsPerLane + i;
        const std::uint32_t height =
            tiles_m(order, order.groups.at(min(group, order.groups.count - 1), order.rows));
        total += heights[i] = group < order.groups.count ? height : 0;
      }
      const auto [item, within] = gpu::warp_search(heights, tile_row - tile_rows_before_);
      if (item < kGroupsPerWarp && first_group_ + item < order.groups.count) {
        tile =
            tile_of(order, order.groups.at(first_group_ + item, order.rows), within, tile_column);
        return true;
      }
      tile_rows_before_ += gpu::warp_sum(total);
    }
    return false;
  }

 private:
  static constexpr int kGroupsPerLane = 4;
  static constexpr int kGroupsPerWarp = kGroupsPerLane * gpu::kWarpSize;

  __device__ static std::uint32_t tiles_m(const GroupOrder& order, const Groups::Group& group) {
    return order.tile_m(group.end - group.begin + order.tile_m.divisor() - 1).quotient;
  }

  __device__ static GroupTile tile_of(const GroupOrder& order, const Groups::Group& group,
                                      std::uint32_t tile_row, std::uint32_t tile_column) {
    const std::uint32_t band_start = tile_row - tile_row % order.band_rows;
    const std::uint32_t height = min(tiles_m(order, group) - band_start, order.band_rows);
    const std::uint32_t in_band = (tile_row - band_start) * order.tiles_n.divisor() + tile_column;
    const int tile_m = order.tile_m.divisor();
    const int first_row = group.begin + (band_start + in_band % height) * tile_m;
    return {first_row, min(first_row + tile_m, group.end), in_band / height, group.expert};
  }

  int first_group_ = 0;
  std::uint32_t tile_rows_before_ = 0;
};

/// What fills the accumulator of a tile whose expert is negative: zero, or NaN for a bad id.
__device__ __forceinline__ float fill_value(int expert) {
  return expert == Groups::kZeros ? 0.0F : from_bits(kNanBits);
}

}  // namespace spotweld::gemm
