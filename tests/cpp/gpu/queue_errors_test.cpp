#include "gpu/runtime/queue_errors.hpp"

#include <gtest/gtest.h>

namespace spotweld::gpu {
namespace {

TEST(QueueErrors, AnUncoveredGpuIsToldWhatToBuild) {
  EXPECT_EQ(uncovered_message("80 120", "NVIDIA H100", 90),
            "spotweld: this build has code for 80 120, but the NVIDIA H100 is sm_90. Build again "
            "from source on this machine, or with SPOTWELD_CUDA_ARCHS=90a.");
  EXPECT_TRUE(uncovered_message("90a", "NVIDIA A100", 80).ends_with("SPOTWELD_CUDA_ARCHS=80."));
  EXPECT_TRUE(uncovered_message("90a", "NVIDIA L4", 89).ends_with("SPOTWELD_CUDA_ARCHS=89."));
  EXPECT_TRUE(uncovered_message("100a", "NVIDIA B300", 103).ends_with("SPOTWELD_CUDA_ARCHS=103a."));
}

TEST(QueueErrors, AGpuThatNoBuildCoversIsNotToldToRebuild) {
  EXPECT_EQ(uncovered_message("80 90a", "Tesla T4", 75),
            "spotweld: this build has code for 80 90a, but the Tesla T4 is sm_75. Spotweld needs "
            "sm_80 or later.");
}

TEST(QueueErrors, AnOldDriverIsToldFromNone) {
  EXPECT_TRUE(old_driver_message(13000, 12080)
                  .starts_with("spotweld: this build uses CUDA 13.0, but the NVIDIA driver is for "
                               "CUDA 12.8. Update the driver"));
  EXPECT_TRUE(old_driver_message(13000, 0).ends_with("found no NVIDIA driver."));
}

}  // namespace
}  // namespace spotweld::gpu
