#include "core/fast_divmod.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace spotweld {
namespace {

TEST(FastDivmod, IsExactAtBothEndsOfItsRange) {
  constexpr std::uint32_t kLimit = 1U << 31;
  std::vector<std::uint32_t> divisors = {kLimit, kLimit - 1, kLimit / 2 + 1, 27280, 1000003};
  for (std::uint32_t divisor = 1; divisor <= 3000; ++divisor) divisors.push_back(divisor);
  for (const std::uint32_t divisor : divisors) {
    const std::uint32_t last_multiple = (kLimit - 1) / divisor * divisor;
    for (const std::uint32_t value :
         {0U, divisor - 1, divisor, last_multiple - 1, last_multiple, kLimit - 1}) {
      const auto [quotient, remainder] = FastDivmod(divisor)(value % kLimit);
      ASSERT_EQ(quotient, value % kLimit / divisor);
      ASSERT_EQ(remainder, value % kLimit % divisor);
    }
  }
  EXPECT_EQ(FastDivmod()(kLimit - 1).quotient, kLimit - 1);
}

}  // namespace
}  // namespace spotweld
