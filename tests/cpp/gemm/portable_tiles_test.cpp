#include <gtest/gtest.h>

#include <set>
#include <utility>

#include "gemm/sm80/tile_choice.hpp"

namespace spotweld::gemm::sm80 {
namespace {

constexpr GpuModel kA100{80, 108, 164 * 1024}, kRtx3090{86, 82, 100 * 1024};
constexpr GpuModel kL4{89, 58, 100 * 1024}, kRtx4090{89, 128, 100 * 1024};
constexpr GpuModel kH100{90, 132, 228 * 1024}, kRtx5090{120, 170, 100 * 1024};
constexpr GpuModel kModels[] = {kA100, kRtx3090, kL4, kRtx4090, kH100, kRtx5090};

using Tiles = std::span<const TileConfig>;
constexpr std::pair<Tiles, Operands> kTables[] = {{kLinearTiles, Operands::kHalf},
                                                  {kE4m3Tiles, Operands::kE4m3},
                                                  {kWideE4m3Tiles, Operands::kE4m3}};

const TileConfig& linear_tile(const GpuModel& gpu, const GemmShape& shape, int batch = 1) {
  return kLinearTiles[choose_tile(kLinearTiles, Operands::kHalf, gpu, shape, batch)];
}

TEST(PortableTiles, FitEveryGpuAndAreAllUsed) {
  for (const auto& [tiles, operands] : kTables) {
    for (const TileConfig& tile : tiles) EXPECT_LE(tile.pipeline_bytes(), 96 * 1024);
    std::set<int> used;
    for (const GpuModel& gpu : kModels) {
      for (int m = 17; m < 8192; m += m / 2) {
        used.insert(choose_tile(tiles, operands, gpu, {m, 4096, 4096}));
      }
    }
    EXPECT_EQ(used.size(), tiles.size());
  }
}

TEST(PortableTiles, FewRowsKeepHalfTheSmsBusy) {
  for (const GpuModel& gpu : kModels) {
    for (const int n : {4096, 6144, 14336}) {
      for (int m = 17; m <= 512; ++m) {
        const TileConfig& tile = linear_tile(gpu, {m, n, 4096});
        EXPECT_GE(2 * ceil_div(m, tile.m) * ceil_div(n, tile.n), gpu.sm_count)
            << m << " x " << n << " on sm_" << gpu.arch;
      }
    }
  }
}

TEST(PortableTiles, TheLargestIsForSmsThatHoldOneCta) {
  const GemmShape shape{8192, 14336, 4096};
  for (const GpuModel& gpu : {kA100, kRtx3090, kL4, kRtx4090}) {
    EXPECT_EQ(linear_tile(gpu, shape).n, 256) << gpu.arch;
  }
  EXPECT_EQ(linear_tile(kH100, shape).n, 128);
}

TEST(PortableTiles, BatchesAndGroupsCount) {
  EXPECT_EQ(linear_tile(kH100, {128, 512, 128}).m, 32);
  EXPECT_EQ(linear_tile(kH100, {128, 512, 128}, 128).m, 128);
  const auto rows_with = [](int groups) {
    return kE4m3Tiles[choose_tile(kE4m3Tiles, Operands::kE4m3, kRtx4090, {4096, 4096, 4096}, 1,
                                  groups)]
        .m;
  };
  EXPECT_EQ(rows_with(8), 128);
  EXPECT_EQ(rows_with(256), 32);
  EXPECT_EQ(choose_tile(kE4m3Tiles, Operands::kE4m3, kRtx4090, {0, 4096, 4096}, 1, 8), 0);
}

}  // namespace
}  // namespace spotweld::gemm::sm80
