#include "core/overlap.hpp"

#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

namespace spotweld {
namespace {

class Overlap : public ::testing::Test {
 protected:
  TensorView view(int offset, const Dims& shape, const Dims& strides) {
    return {&arena_[arena_.size() / 2 + offset], DType::kFloat32, Device::cpu(), shape, strides};
  }

 private:
  std::vector<float> arena_ = std::vector<float>(4096);
};

std::multiset<const float*> addresses(const TensorView& matrix) {
  std::multiset<const float*> all;
  for (int i = 0; i < matrix.shape[0]; ++i) {
    for (int j = 0; j < matrix.shape[1]; ++j) {
      all.insert(static_cast<float*>(matrix.data) + i * matrix.strides[0] + j * matrix.strides[1]);
    }
  }
  return all;
}

TEST_F(Overlap, NoRealOverlapIsMissed) {
  std::mt19937 engine(0);
  const auto pick = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(engine);
  };
  const auto random_view = [&] {
    return view(pick(-20, 20), {pick(1, 4), pick(1, 4)}, {pick(-12, 12), pick(-3, 3)});
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const TensorView a = random_view();
    const TensorView b = random_view();
    const auto in_a = addresses(a);
    for (const float* address : in_a)
      ASSERT_TRUE(in_a.count(address) == 1 || may_overlap_itself(a));
    for (const float* address : addresses(b))
      ASSERT_TRUE(!in_a.contains(address) || may_overlap(a, b));
  }
}

TEST_F(Overlap, SlicesOfOneBufferAreApart) {
  EXPECT_FALSE(may_overlap(view(0, {4, 8}, {8, 1}), view(32, {4, 8}, {8, 1})));
  EXPECT_FALSE(may_overlap(view(0, {4, 8}, {48, 1}), view(8, {4, 8}, {48, 1})));
  EXPECT_FALSE(may_overlap(view(0, {4, 8}, {16, 2}), view(1, {4, 8}, {16, 2})));
  EXPECT_FALSE(may_overlap(view(0, {2, 3, 8}, {48, 16, 1}), view(8, {8}, {1})));
  EXPECT_FALSE(may_overlap(view(0, {2, 3, 8}, {52, 16, 1}), view(8, {2, 3, 8}, {52, 16, 1})));
  EXPECT_FALSE(may_overlap(view(0, {0, 8}, {8, 1}), view(0, {4, 8}, {8, 1})));
  EXPECT_FALSE(may_overlap_itself(view(0, {4, 1, 8}, {1, 0, 4})));
}

TEST_F(Overlap, SameElementsIgnoresTheStridesOfSingleRows) {
  EXPECT_TRUE(same_elements(view(0, {1, 8}, {8, 1}), view(0, {1, 8}, {99, 1})));
  EXPECT_FALSE(same_elements(view(0, {8, 8}, {8, 1}), view(0, {8, 8}, {1, 8})));
}

}  // namespace
}  // namespace spotweld
