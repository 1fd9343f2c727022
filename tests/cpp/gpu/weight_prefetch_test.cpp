#include "gpu/weight_prefetch.hpp"

#include <gtest/gtest.h>

namespace spotweld::gpu {
namespace {

/// From each card's L2 size, bus width, memory clock and SM clock.
constexpr MemoryFacts kH100Memory{50 << 20, 2.0 * 5120 / 8 * 2619 / 1980};
constexpr MemoryFacts kH200Memory{60 << 20, 2.0 * 6016 / 8 * 3201 / 1980};

WeightPrefetch prefetch_of_rows(std::int64_t rows, int cycles, const MemoryFacts& memory) {
  return WeightPrefetch::of(
      TensorView::contiguous(nullptr, DType::kBFloat16, Device::cuda(), {rows, 2048}), cycles,
      memory);
}

TEST(WeightPrefetch, KeepsPaceWithTheBandwidth) {
  EXPECT_EQ(prefetch_of_rows(16384, 4096, kH100Memory).bytes_per_cycle, 1420U);
  EXPECT_EQ(prefetch_of_rows(16384, 4096, kH200Memory).bytes_per_cycle, 2040U);
}

TEST(WeightPrefetch, EndsWithTheTimeTheCacheOrTheWeight) {
  constexpr int kUnlimited = WeightPrefetch::kUnlimitedCycles;
  EXPECT_EQ(prefetch_of_rows(16384, 4096, kH100Memory).chunks, 1420U);
  EXPECT_EQ(prefetch_of_rows(16384, kUnlimited, kH100Memory).chunks, 25U * 256);
  EXPECT_EQ(prefetch_of_rows(16384, kUnlimited, kH200Memory).chunks, 30U * 256);
  EXPECT_EQ(prefetch_of_rows(100, kUnlimited, kH100Memory).chunks, 100U);
}

}  // namespace
}  // namespace spotweld::gpu
