#include "gemm/schedule/tiling.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "gemm/schedule/tile_order.hpp"

namespace spotweld::gemm {
namespace {

constexpr Hardware kH100 = {132, {0, 132, 66, 39, 30, 22, 17, 15, 15}, 50 << 20, 1693};
/// The same, a small slice of one, and a GPU that takes no clusters.
constexpr Hardware kGpus[] = {
    kH100, {16, {0, 16, 8, 5, 4, 3, 2, 2, 2}, 6 << 20, 210}, {7, {0, 7}, 6 << 20, 210}};

using Candidates = std::span<const Candidate>;
constexpr Candidates kLists[] = {kCandidates, kScaledCandidates, kWideCandidates, kGatedCandidates,
                                 kGatedScaledCandidates};

std::vector<Problem> many_problems() {
  std::vector<Problem> problems;
  for (const std::int64_t m : {1, 17, 64, 65, 129, 512, 1335, 4096, 1 << 24}) {
    for (const std::int64_t n : {1, 32, 200, 1536, 4096, 151936}) {
      for (const std::int64_t k : {1, 64, 200, 4096, 1 << 20}) {
        problems.push_back({m, n, k, problems.size() % 3 == 0, problems.size() % 7 == 0,
                            problems.size() % 2 == 0});
      }
    }
  }
  return problems;
}

/// Names the first rule that a tiling breaks, if any.
std::string_view fault_of(const Tiling& tiling, const Problem& problem, const Hardware& gpu) {
  const Tile& tile = kTiles.at(tiling.tile);
  const ClusterShape& cluster = tiling.cluster;
  const int rows = tiling.tile_rows;
  const bool splits = cluster.splits > 1;
  const std::pair<bool, std::string_view> rules[] = {
      {tile.transposed ? tile.min_width() <= rows && rows <= tile.rows : rows == tile.rows, "rows"},
      {tiling.cluster_tiles_m == ceil_div(problem.m, rows * cluster.rows), "tiles along M"},
      {tiling.cluster_tiles_n == ceil_div(problem.n, tile.columns * cluster.columns), "along N"},
      {gpu.clusters.at(cluster.ctas()) > 0, "cluster size"},
      {1 <= tiling.clusters && tiling.clusters <= tiling.cluster_tiles(), "clusters"},
      {3 <= tiling.stages && tiling.stages <= kMaxStages, "stages"},
      {tiling.band_rows >= 1, "band"},
      {tiling.smem_bytes() <= kSm90SmemBytes, "smem"},
      {!tiling.shares_sm || tile.fits_two_per_sm(), "registers"},
      {tiling.scales_offset() >= tile.consumer_warps() * tile.staging_bytes, "staging"},
      {!tiling.streams_weight || cluster.rows == 1, "streaming"},
      {!tile.gated || cluster.rows == 1, "gate"},
      {std::has_single_bit(static_cast<unsigned>(cluster.columns)), "turns"},
      {rows % 8 == 0 && tile.columns % (8 * cluster.rows) == 0, "swizzle"},
      {!splits || (tiling.single_wave() && tile.can_split()), "split"},
      {tile.element_bytes() * problem.k > std::int64_t{cluster.splits - 1} * kTileKBytes, "depth"},
      {!splits || tiling.scales_offset() >= round_up(rows, 32) * tile.columns * 4, "reduction"}};
  for (const auto& [holds, name] : rules) {
    if (!holds) return name;
  }
  return "";
}

TEST(Tiling, EveryLayoutCanRun) {
  for (const Hardware& gpu : kGpus) {
    for (const Problem& problem : many_problems()) {
      SCOPED_TRACE(::testing::Message() << problem.m << " x " << problem.n << " x " << problem.k);
      for (const Candidates candidates : kLists) {
        EXPECT_EQ(fault_of(plan_tiles(candidates, problem, gpu), problem, gpu), "");
        for (const Candidate& candidate : candidates) {
          for (const Tiling& tiling : tilings_of(candidate, problem, gpu)) {
            ASSERT_EQ(fault_of(tiling, problem, gpu), "") << "tile " << tiling.tile;
          }
        }
      }
    }
  }
}

TEST(Tiling, EveryTileHasACandidate) {
  std::set<int> used;
  for (const Candidates candidates : kLists) {
    for (const Candidate& candidate : candidates) used.insert(candidate.tile);
  }
  for (const Candidate& candidate : kGroupedCandidates) used.insert(candidate.tile);
  EXPECT_EQ(used.size(), kTiles.size());
}

TEST(Tiling, WideTilesSplitKAsTheUsualOnesDo) {
  for (const Hardware& gpu : kGpus) {
    for (const Problem& problem : many_problems()) {
      EXPECT_GE(kTiles.at(plan_wide_tiles(problem, true, gpu).tile).staging_bytes, 16 * 128 * 4);
      const Tiling wide = plan_wide_tiles(problem, false, gpu);
      EXPECT_EQ(fault_of(wide, problem, gpu), "");
      EXPECT_GT(std::ranges::count(kWideCandidates, wide.tile, &Candidate::tile), 0);
      EXPECT_EQ(wide.cluster.splits, plan_tiles(kScaledCandidates, problem, gpu).cluster.splits);
    }
  }
}

TEST(Tiling, AGateIsFusedOnlyWhereKWouldNotBeSplit) {
  for (const bool scaled : {false, true}) {
    const Candidates plain = scaled ? Candidates(kScaledCandidates) : kCandidates;
    for (const Hardware& gpu : kGpus) {
      for (const Problem& problem : many_problems()) {
        const std::optional<Tiling> tiling = plan_gated_tiles(scaled, problem, gpu);
        if (!tiling) continue;
        EXPECT_TRUE(kTiles.at(tiling->tile).gated && problem.m > kMaxSkinnyRows);
        EXPECT_EQ(plan_tiles(plain, problem, gpu).cluster.splits, 1);
      }
    }
    EXPECT_TRUE(plan_gated_tiles(scaled, {4096, 24576, 4096}, kH100));
    EXPECT_FALSE(plan_gated_tiles(scaled, {256, 512, 4096}, kH100));
  }
}

TEST(Tiling, GroupsHaveAPositionForEveryTileThatTheyCanMake) {
  for (const Hardware& gpu : kGpus) {
    for (const Problem& problem : many_problems()) {
      for (const int groups : {1, 8, 300}) {
        const Tiling tiling = plan_grouped_tiles(problem, groups, gpu);
        // At worst, all groups but one have a single row.
        const std::int64_t single = std::min<std::int64_t>(groups - 1, problem.m);
        const int rows = tiling.tile_rows * tiling.cluster.rows;
        EXPECT_GE(tiling.cluster_tiles_m, single + ceil_div(problem.m - single, rows));
        EXPECT_GT(std::ranges::count(kGroupedCandidates, tiling.tile, &Candidate::tile), 0);
        EXPECT_TRUE(tiling.cluster.splits == 1 && tiling.clusters > 0 && tiling.stages >= 3);
        EXPECT_LE(tiling.smem_bytes(), kSm90SmemBytes);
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

TEST(Tiling, LightCtasLeaveRoomForTheNextKernel) {
  const Tiling tiling = plan_tiles(kScaledCandidates, {64, 2112, 7168}, kH100);
  EXPECT_LE(tiling.clusters * tiling.cluster.ctas(), 132);
  EXPECT_LE(2 * tiling.smem_bytes(), kSm90SmemBytes);
}

TEST(Tiling, AShortKHidesItsOutputBehindTheNextTile) {
  EXPECT_TRUE(kTiles.at(plan_tiles(kCandidates, {4096, 32768, 512}, kH100).tile).ping_pong);
}

TEST(Tiling, LittleOfTheWavesIsPaddingOrIdle) {
  for (const std::int64_t m : {800, 1335, 2466, 4096}) {
    for (const std::int64_t n : {3584, 4096, 6144, 14336, 28672}) {
      const Tiling tiling = plan_tiles(kCandidates, {m, n, 4096}, kH100);
      const std::int64_t waves = ceil_div(tiling.cluster_tiles(), tiling.clusters);
      const std::int64_t covered = waves * 132 * tiling.tile_rows * kTiles.at(tiling.tile).columns;
      EXPECT_GE(100 * m * n, 80 * covered) << m << " x " << n;
    }
  }
}

TEST(Tiling, BlockScalesLeaveRoomForAFourthStage) {
  const Tiling tiling = plan_tiles(kScaledCandidates, {8192, 8192, 8192}, kH100);
  EXPECT_EQ(kTiles.at(tiling.tile).columns, 256);
  EXPECT_EQ(tiling.stages, 4);
}

TEST(Tiling, TheChoiceFollowsTheGpu) {
  const Problem problem{1335, 3584, 9728};
  for (const int sms : {132, 114, 78, 132}) {
    Hardware gpu = kH100;
    gpu.sm_count = sms;
    for (int& clusters : gpu.clusters) clusters = clusters * sms / 132;
    const Tiling tiling = plan_tiles(kCandidates, problem, gpu);
    const std::int64_t places = ceil_div(tiling.cluster_tiles(), tiling.clusters) * sms;
    EXPECT_GE(10 * tiling.cluster_tiles() * tiling.cluster.ctas(), 8 * places) << sms;
    EXPECT_LE(tiling.clusters * tiling.cluster.ctas(), sms);
  }
}

TEST(SkinnyPlan, FitsAnSmAndLeavesNoWarpIdle) {
  for (const Problem& shape : many_problems()) {
    for (const int element_bytes : {1, 2}) {
      const SkinnyPlan plan = plan_skinny(shape.n, shape.k, element_bytes, kH100);
      EXPECT_TRUE(plan.n_tiles() == 1 || plan.n_tiles() == 2);
      EXPECT_TRUE(1 <= plan.warps && plan.warps <= kSkinnyWarps);
      EXPECT_LT((plan.warps - 1) * kSkinnyChunkBytes, element_bytes * shape.k);
    }
  }
  EXPECT_EQ(plan_skinny(8, 0, 2, kH100).warps, 1);
}

/// Under PDL, an SM that takes one CTA of a wave may take as many as it can hold.
TEST(SkinnyPlan, NoSmReadsMuchMoreThanItsShare) {
  for (const Hardware& gpu : kGpus) {
    for (std::int64_t n = 8 * gpu.sm_count; n < 200'000; n += n / 16) {
      for (const std::int64_t k : {2048, 3072, 16384}) {
        const SkinnyPlan plan = plan_skinny(n, k, 2, gpu);
        const std::int64_t ctas_per_sm = kSkinnyWarps / plan.warps;
        const std::int64_t waves = ceil_div(ceil_div(n, plan.columns), gpu.sm_count * ctas_per_sm);
        EXPECT_LT((plan.columns - 1) * ctas_per_sm * waves * gpu.sm_count, n) << n << " x " << k;
      }
    }
  }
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
