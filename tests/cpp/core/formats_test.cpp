#include "core/formats.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace spotweld {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Format {
  const char* name;
  std::uint32_t (*encode)(float);
  float (*decode)(std::uint32_t);
  int mantissa_bits;
  int bias;
  std::uint32_t largest;  // The code of the largest finite value.
  std::uint32_t sign;
  std::uint32_t overflow;
  std::uint32_t nan;
};

class Formats : public ::testing::TestWithParam<Format> {};

TEST_P(Formats, EveryFiniteCodeHasItsDefinedValue) {
  const Format& f = GetParam();
  for (std::uint32_t code = 0; code <= f.largest; ++code) {
    const int exponent = static_cast<int>(code >> f.mantissa_bits);
    const double fraction = std::ldexp(code % (1U << f.mantissa_bits), -f.mantissa_bits);
    const auto value =
        static_cast<float>(exponent == 0 ? std::ldexp(fraction, 1 - f.bias)
                                         : std::ldexp(1 + fraction, exponent - f.bias));
    ASSERT_EQ(bits_of(f.decode(code)), bits_of(value)) << code;
    ASSERT_EQ(bits_of(f.decode(code | f.sign)), bits_of(-value)) << code;
    ASSERT_EQ(f.encode(value), code);
    ASSERT_EQ(f.encode(-value), code | f.sign);
  }
}

TEST_P(Formats, EveryMidpointRoundsToEvenAndItsNeighboursToNearest) {
  const Format& f = GetParam();
  for (std::uint32_t code = 0; code < f.largest; ++code) {
    const auto middle = static_cast<float>((double{f.decode(code)} + f.decode(code + 1)) / 2);
    ASSERT_EQ(f.encode(middle), code + code % 2);
    ASSERT_EQ(f.encode(-middle), (code + code % 2) | f.sign);
    ASSERT_EQ(f.encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(f.encode(std::nextafter(middle, kInf)), code + 1);
  }
}

TEST_P(Formats, OverflowAndNan) {
  const Format& f = GetParam();
  EXPECT_EQ(f.encode(std::numeric_limits<float>::max()), f.overflow);
  EXPECT_EQ(f.encode(kInf), f.overflow);
  EXPECT_EQ(f.encode(-kInf), f.overflow | f.sign);
  EXPECT_EQ(f.encode(kNan), f.nan);
  EXPECT_EQ(f.encode(-kNan), f.nan);
}

INSTANTIATE_TEST_SUITE_P(
    All, Formats,
    ::testing::Values(Format{"bf16", encode_bf16, decode_bf16, 7, 127, 0x7F7F, 0x8000, 0x7F80,
                             0x7FFF},
                      Format{"f16", encode_f16, decode_f16, 10, 15, 0x7BFF, 0x8000, 0x7C00, 0x7FFF},
                      Format{"e4m3", encode_e4m3, decode_e4m3, 3, 7, 0x7E, 0x80, 0x7E, 0x7F},
                      Format{"e2m1", encode_e2m1, decode_e2m1, 1, 1, 7, 8, 7, 7}),
    [](const auto& test) { return test.param.name; });

TEST(E8m0, EveryCodeIsAPowerOfTwoButTheLast) {
  for (int code = 0; code < 255; ++code) EXPECT_EQ(decode_e8m0(code), std::ldexp(1.0F, code - 127));
  EXPECT_TRUE(std::isnan(decode_e8m0(255)));
}

}  // namespace
}  // namespace spotweld
