#include "gpu/rows/team.hpp"

#include <gtest/gtest.h>

#include "norm/norm_params.hpp"

namespace spotweld::gpu {
namespace {

TEST(RowTeam, CoversEveryWidthWithALegalShape) {
  for (const int max_blocks : {1, 8, 16}) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      for (std::int64_t width = 1; width <= 400000; ++width) {
        const RowTeam team = norm_team(width, dtype, max_blocks);
        ASSERT_GE(team.packs * team.threads * team.ctas, packs_in(width, dtype));
        ASSERT_LE(team.ctas, max_blocks);
        ASSERT_TRUE(team.ctas == 1 || team.threads > kWarpSize) << width;
        ASSERT_GE(team.threads, RowTeam::kMinThreads);
        ASSERT_LE(team.threads * team.teams_per_cta(), RowTeam::kMaxThreads);
        ASSERT_TRUE(team.threads % kWarpSize == 0 || kWarpSize % team.threads == 0) << width;
      }
    }
  }
}

TEST(RowTeam, LeavesNoThreadIdleAtCommonWidths) {
  for (const int width : {128, 1536, 3072, 4096, 5120, 7168, 16384, 131072}) {
    const RowTeam team = norm_team(width, DType::kBFloat16, RowTeam::kMaxCtas);
    EXPECT_EQ(team.threads * team.packs * team.ctas * 8, width);
  }
}

TEST(RowTeam, HoldsTheWidestNormInRegisters) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    EXPECT_EQ(norm_team(262144, dtype, RowTeam::kMaxCtas).packs * kPackBytes / size_of(dtype), 32);
  }
}

}  // namespace
}  // namespace spotweld::gpu
