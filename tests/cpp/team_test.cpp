#include "gpu/team.hpp"

#include <gtest/gtest.h>

namespace spotweld::gpu {
namespace {

TEST(RowTeam, CoversEveryWidthWithALegalShape) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (std::int64_t width = 1; width <= 70000; ++width) {
      const RowTeam team = RowTeam::for_row(width, dtype);
      const std::int64_t turn_columns = team.threads * kPackBytes / size_of(dtype);
      ASSERT_GE(team.packs * turn_columns, width);
      ASSERT_LT((team.packs - 1) * turn_columns, width);
      ASSERT_GE(team.threads, RowTeam::kMinThreads);
      ASSERT_LE(team.threads * team.teams_per_block(), RowTeam::kMaxThreads);
      ASSERT_TRUE(team.threads % kWarpSize == 0 || kWarpSize % team.threads == 0) << width;
    }
  }
}

TEST(RowTeam, LeavesNoThreadIdleAtWansWidths) {
  for (const int width : {1536, 3072, 5120}) {
    const RowTeam team = RowTeam::for_row(width, DType::kBFloat16);
    EXPECT_EQ(team.threads * team.packs * 8, width);
  }
}

}  // namespace
}  // namespace spotweld::gpu
