#include "gemm/schedule/tiling.hpp"

#include <gtest/gtest.h>

#include <set>
#include <vector>

#include "gemm/schedule/tile_order.hpp"

namespace spotweld::gemm {
namespace {

constexpr gpu::ClusterCapacity kH100 = {0, 132, 66, 39, 30, 22, 17, 15, 15};
/// The same, a small slice of one, and a GPU that takes no clusters.
constexpr gpu::ClusterCapacity kGpus[] = {kH100, {0, 16, 8, 5, 4, 3, 2, 2, 2}, {0, 7}};

using Candidates = std::span<const Candidate>;
constexpr Candidates kLists[] = {kCandidates, kScaledCandidates, kWideCandidates};

std::vector<GemmShape> many_shapes() {
  std::vector<GemmShape> shapes;
  for (const std::int64_t m : {1, 17, 64, 65, 129, 512, 4096, 1 << 24}) {
    for (const std::int64_t n : {1, 32, 200, 1536, 4096, 151936}) {
      for (const std::int64_t k : {1, 64, 200, 4096, 1 << 20}) shapes.push_back({m, n, k});
    }
  }
  return shapes;
}

void expect_runnable(const Tiling& tiling, const GemmShape& shape,
                     const gpu::ClusterCapacity& gpu) {
  const Tile& tile = kTiles.at(tiling.tile);
  const ClusterShape& cluster = tiling.cluster;
  EXPECT_EQ(tiling.cluster_tiles_m, ceil_div(shape.m, tile.rows * cluster.rows));
  EXPECT_EQ(tiling.cluster_tiles_n, ceil_div(shape.n, tile.columns * cluster.columns));
  EXPECT_GT(gpu.at(cluster.ctas()), 0);
  EXPECT_TRUE(1 <= tiling.clusters && tiling.clusters <= tiling.cluster_tiles());
  EXPECT_TRUE(3 <= tiling.stages && tiling.stages <= kMaxStages);
  EXPECT_GE(tiling.band_rows, 1);
  EXPECT_LE(tiling.smem_bytes(), kSm90SmemBytes);
  EXPECT_GE(tiling.smem_bytes(), tile.consumer_warps() * tile.staging_bytes);
  // The box that each block loads must start on a whole swizzle pattern.
  EXPECT_EQ(tile.rows % (8 * cluster.columns), 0);
  EXPECT_EQ(tile.columns % (8 * cluster.rows), 0);
  if (cluster.splits > 1) {
    EXPECT_TRUE(tiling.single_wave() && tile.can_split());
    EXPECT_GT(tile.element_bytes() * shape.k, (cluster.splits - 1) * kTileKBytes);
    EXPECT_GE(tiling.smem_bytes(), tile.rows * tile.columns * 4);
  }
}

TEST(Tiling, EveryLayoutCanRun) {
  for (const auto& gpu : kGpus) {
    for (const GemmShape& shape : many_shapes()) {
      SCOPED_TRACE(::testing::Message() << shape.m << " x " << shape.n << " x " << shape.k);
      for (const Candidates candidates : kLists) {
        expect_runnable(plan_tiles(candidates, shape, gpu), shape, gpu);
        for (const Candidate& candidate : candidates) {
          const auto tiling = make_tiling(candidate, shape, gpu);
          if (tiling) expect_runnable(*tiling, shape, gpu);
        }
      }
    }
  }
}

TEST(Tiling, EveryTileHasACandidate) {
  std::set<int> used;
  for (const Candidate& candidate : kGatedCandidates) used.insert(candidate.tile);
  for (const Candidates candidates : kLists) {
    for (const Candidate& candidate : candidates) used.insert(candidate.tile);
  }
  EXPECT_EQ(used.size(), kTiles.size());
}

TEST(Tiling, WideTilesSplitKAsTheUsualOnesDo) {
  for (const auto& gpu : kGpus) {
    for (const GemmShape& shape : many_shapes()) {
      const Tiling wide = plan_wide_tiles(shape, gpu);
      expect_runnable(wide, shape, gpu);
      EXPECT_GT(std::ranges::count(kWideCandidates, wide.tile, &Candidate::tile), 0);
      EXPECT_EQ(wide.cluster.splits, plan_tiles(kScaledCandidates, shape, gpu).cluster.splits);
    }
  }
}

TEST(Tiling, AGateIsFusedOnlyWhereKWouldNotBeSplit) {
  for (const auto& gpu : kGpus) {
    for (const GemmShape& shape : many_shapes()) {
      const std::optional<Tiling> tiling = plan_gated_tiles(shape, gpu);
      if (!tiling) continue;
      expect_runnable(*tiling, shape, gpu);
      EXPECT_TRUE(kTiles.at(tiling->tile).gated);
      EXPECT_EQ(plan_tiles(kCandidates, shape, gpu).cluster.splits, 1);
    }
  }
  EXPECT_TRUE(plan_gated_tiles({4096, 24576, 4096}, kH100));
  EXPECT_FALSE(plan_gated_tiles({256, 512, 4096}, kH100));
}

TEST(Tiling, GroupsHaveAPositionForEveryTileThatTheyCanMake) {
  for (const auto& gpu : kGpus) {
    for (const GemmShape& shape : many_shapes()) {
      for (const int groups : {1, 8, 300}) {
        const Tiling tiling = plan_grouped_tiles(shape, groups, gpu);
        // At worst, all groups but one have a single row.
        const std::int64_t single = std::min<std::int64_t>(groups - 1, shape.m);
        const int rows = kTiles.at(tiling.tile).rows * tiling.cluster.rows;
        EXPECT_GE(tiling.cluster_tiles_m, single + ceil_div(shape.m - single, rows));
        EXPECT_GT(std::ranges::count(kScaledCandidates, tiling.tile, &Candidate::tile), 0);
        EXPECT_TRUE(tiling.cluster.splits == 1 && tiling.clusters > 0 && tiling.stages >= 3);
      }
    }
  }
}

TEST(Tiling, ASmallOutputSplitsKAndALargeOneDoesNot) {
  const Tiling small = plan_tiles(kCandidates, {32, 512, 4096}, kH100);
  EXPECT_GE(small.clusters * small.cluster.ctas(), 64);
  EXPECT_GT(small.cluster.splits, 1);
  const Tiling large = plan_tiles(kCandidates, {4096, 4096, 16384}, kH100);
  EXPECT_EQ(large.clusters * large.cluster.ctas(), 132);
  EXPECT_EQ(large.cluster.splits, 1);
}

TEST(Tiling, LightCtasOnEverySmLeaveRoomForTheNextKernel) {
  const Tiling tiling = plan_tiles(kScaledCandidates, {64, 2112, 7168}, kH100);
  EXPECT_EQ(tiling.clusters * tiling.cluster.ctas(), 132);
  EXPECT_LE(2 * tiling.smem_bytes(), kSm90SmemBytes);
}

TEST(Tiling, AShortKHidesItsOutputBehindTheNextTile) {
  EXPECT_TRUE(kTiles.at(plan_tiles(kCandidates, {4096, 32768, 512}, kH100).tile).ping_pong);
}

TEST(Tiling, TheLastWaveIsNearlyFull) {
  for (const std::int64_t n : {512, 1536, 4096, 6144, 14336, 28672}) {
    const Tiling tiling = plan_tiles(kCandidates, {4096, n, 4096}, kH100);
    const Tile& tile = kTiles.at(tiling.tile);
    const std::int64_t waves = ceil_div(tiling.cluster_tiles(), tiling.clusters);
    EXPECT_GE(100 * n * 4096, 92 * waves * 132 * tile.rows * tile.columns) << n;
  }
}

TEST(SkinnyPlan, FitsAnSmAndLeavesNoWarpIdle) {
  for (const GemmShape& shape : many_shapes()) {
    for (const int element_bytes : {1, 2}) {
      const SkinnyPlan plan = plan_skinny(shape.n, shape.k, element_bytes, 132);
      EXPECT_TRUE(plan.n_tiles == 1 || plan.n_tiles == 2);
      EXPECT_TRUE(1 <= plan.warps && plan.warps <= kSkinnyWarps);
      EXPECT_LT((plan.warps - 1) * kSkinnyChunkBytes, element_bytes * shape.k);
    }
  }
  EXPECT_EQ(plan_skinny(8, 0, 2, 132).warps, 1);
}

TEST(TileOrder, VisitsEveryTileOnce) {
  for (const unsigned rows : {1, 3, 8, 21}) {
    for (const unsigned columns : {1, 2, 13}) {
      for (const int band : {1, 4, 8, 32}) {
        const TileOrder order(rows, columns, band);
        std::set<unsigned> seen;
        for (unsigned i = 0; i < order.size(); ++i) {
          ASSERT_TRUE(order[i].row < rows && order[i].column < columns);
          seen.insert(order[i].row * columns + order[i].column);
        }
        EXPECT_EQ(order.size(), rows * columns);
        EXPECT_EQ(seen.size(), rows * columns);
      }
    }
  }
}

TEST(TileOrder, GoesDownEachBandAndTurnsAtItsEnd) {
  const TileOrder order(3, 2, 2);
  std::vector<unsigned> tiles(order.size());
  for (unsigned i = 0; i < order.size(); ++i) tiles[i] = 10 * order[i].row + order[i].column;
  EXPECT_EQ(tiles, (std::vector<unsigned>{0, 10, 1, 11, 21, 20}));
}

}  // namespace
}  // namespace spotweld::gemm
