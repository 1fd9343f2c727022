// The order of a grouped matmul's tiles, which only the device can work out.
#pragma once

#include <cstdint>

#include "gemm/scaled_params.hpp"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

struct GroupTile {
  int first_row, end_row;  ///< Those of its rows that are the group's.
  std::uint32_t column;    ///< Counted in tiles.
  int expert;
};

/// Group follows group, each in bands of rows as TileOrder has them.
struct GroupOrder {
  Groups groups;
  int rows;  ///< Of the output.
  FastDivmod tile_rows, across;
  std::uint32_t band_rows;
};

/// A warp's search for the tiles at rising positions. It looks at 128 groups at a time.
class GroupSearch {
 public:
  /// Returns false past the last tile.
  __device__ __forceinline__ bool find(const GroupOrder& order, std::uint32_t position,
                                       GroupTile& tile) {
    const auto [line, in_line] = order.across(position);  // As if it went row by row.
    for (; first_group_ < order.groups.count; first_group_ += kAtOnce) {
      std::uint32_t heights[kEach], total = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int group = first_group_ + gpu::lane_id() * kEach + i;
        const std::uint32_t height =
            height_of(order, order.groups.at(min(group, order.groups.count - 1), order.rows));
        total += heights[i] = group < order.groups.count ? height : 0;
      }
      const auto [item, within] = gpu::warp_search(heights, line - lines_before_);
      if (item < kAtOnce && first_group_ + item < order.groups.count) {
        tile = tile_of(order, order.groups.at(first_group_ + item, order.rows), within, in_line);
        return true;
      }
      lines_before_ += gpu::warp_sum(total);
    }
    return false;
  }

 private:
  static constexpr int kEach = 4;
  static constexpr int kAtOnce = kEach * gpu::kWarpSize;

  __device__ static std::uint32_t height_of(const GroupOrder& order, const Groups::Group& group) {
    return order.tile_rows(group.end - group.begin + order.tile_rows.divisor() - 1).quotient;
  }

  __device__ static GroupTile tile_of(const GroupOrder& order, const Groups::Group& group,
                                      std::uint32_t line, std::uint32_t in_line) {
    const std::uint32_t band_start = line - line % order.band_rows;
    const std::uint32_t height = min(height_of(order, group) - band_start, order.band_rows);
    const std::uint32_t in_band = (line - band_start) * order.across.divisor() + in_line;
    const int tile_rows = order.tile_rows.divisor();
    const int first_row = group.begin + (band_start + in_band % height) * tile_rows;
    return {first_row, min(first_row + tile_rows, group.end), in_band / height, group.expert};
  }

  int first_group_ = 0;
  std::uint32_t lines_before_ = 0;
};

/// What every sum of a tile is, if its expert is negative.
__device__ __forceinline__ float product_without(int expert) {
  return expert == Groups::kZeros ? 0.0F : from_bits(kNanBits);
}

}  // namespace spotweld::gemm
