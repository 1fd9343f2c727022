// The tiles of the portable matmuls. Each table starts with its largest, and all fit 99 KB of smem.
#pragma once

#include "gpu/rows/team.hpp"

namespace spotweld::gemm::sm80 {

/// A CTA's tile, and how its warps and its pipeline divide the work.
struct TileConfig {
  int m, n;
  int warp_m, warp_n;
  int stages;
  int ctas;           ///< How many CTAs must fit in an SM's registers.
  int k_bytes = 128;  ///< The depth of a k-tile: 128 or 256.
  /// With more than one slice, that many warps share each warp tile, and divide every k-tile.
  int slices = 1;
  /// A warp issues its copies during this many of its first steps through a k-tile. Early copies
  /// have longer to land, but a burst of them holds up its loads from smem.
  int copy_steps = 4;

  constexpr int warps_per_slice() const { return m / warp_m * (n / warp_n); }
  constexpr int threads() const { return warps_per_slice() * slices * gpu::kWarpSize; }
  constexpr int stage_bytes() const { return (m + n) * k_bytes; }
  constexpr int pipeline_bytes() const { return stages * stage_bytes(); }
};

/// For 16-bit operands.
inline constexpr TileConfig kLinearTiles[] = {
    {.m = 128, .n = 256, .warp_m = 64, .warp_n = 64, .stages = 2, .ctas = 1, .copy_steps = 1},
    {.m = 128, .n = 128, .warp_m = 64, .warp_n = 64, .stages = 3, .ctas = 2, .copy_steps = 2},
    {.m = 64, .n = 128, .warp_m = 32, .warp_n = 64, .stages = 4, .ctas = 2},
    {.m = 64, .n = 64, .warp_m = 32, .warp_n = 32, .stages = 6, .ctas = 2},
    {.m = 32,
     .n = 32,
     .warp_m = 32,
     .warp_n = 32,
     .stages = 6,
     .ctas = 2,
     .k_bytes = 256,
     .slices = 4,
     .copy_steps = 2},
};

/// For E4M3 operands. The warp tiles are smaller, because a warp has two accumulators.
inline constexpr TileConfig kE4m3Tiles[] = {
    {.m = 128, .n = 128, .warp_m = 64, .warp_n = 32, .stages = 3, .ctas = 1},
    {.m = 64, .n = 64, .warp_m = 32, .warp_n = 32, .stages = 4, .ctas = 3},
    {.m = 32, .n = 32, .warp_m = 16, .warp_n = 32, .stages = 5, .ctas = 4},
};

/// The same, for an Output that takes 128 columns of a row together.
inline constexpr TileConfig kWideE4m3Tiles[] = {
    kE4m3Tiles[0],
    {.m = 32, .n = 128, .warp_m = 16, .warp_n = 32, .stages = 4, .ctas = 2},
};

/// For quantized operands of any other format.
inline constexpr TileConfig kSegmentedTile = {
    .m = 128, .n = 128, .warp_m = 64, .warp_n = 32, .stages = 2, .ctas = 1};

}  // namespace spotweld::gemm::sm80
