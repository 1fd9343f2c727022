#include "core/rows.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace spotweld {
namespace {

struct Walk {
  int grids = 0;
  RowGrid last = {};
  std::vector<std::int64_t> offsets;  // Of every row of the second operand, in elements.
};

/// Walks a contiguous tensor together with a second operand.
Walk walk(const Dims& shape, const Dims& other_shape, const Dims& other_strides,
          bool keep_matrix_rows = false) {
  std::vector<float> memory(4096);
  Rows first;
  Rows second;
  RowSpace space(shape);
  if (keep_matrix_rows) space.keep_matrix_rows();
  space.bind(first, TensorView::contiguous(memory.data(), DType::kFloat32, Device::cpu(), shape));
  space.bind(second, {memory.data(), DType::kFloat32, Device::cpu(), other_shape, other_strides});
  Walk result;
  space.for_each_grid(result.last, [&] {
    ++result.grids;
    for (std::int64_t row = 0; row < result.last.rows; ++row) {
      result.offsets.push_back(second[result.last.locate(row)].as<float>() - memory.data());
    }
  });
  return result;
}

using Offsets = std::vector<std::int64_t>;

TEST(RowSpace, EvenStridesMergeIntoOneAxis) {
  const Walk result = walk({2, 1, 3, 8}, {2, 1, 3, 8}, {144, 7, 48, 1});
  EXPECT_EQ(result.last.extent[0], 6);
  EXPECT_EQ(result.offsets, (Offsets{0, 48, 96, 144, 192, 240}));
}

TEST(RowSpace, BroadcastRowsRepeat) {
  EXPECT_EQ(walk({2, 3, 8}, {2, 1, 8}, {48, 8, 1}).offsets, (Offsets{0, 0, 0, 48, 48, 48}));
  EXPECT_EQ(walk({2, 3, 8}, {3, 8}, {8, 1}).offsets, (Offsets{0, 8, 16, 0, 8, 16}));
}

TEST(RowSpace, MatrixRowsCanBeKeptApart) {
  EXPECT_EQ(walk({2, 3, 8}, {2, 3, 8}, {24, 8, 1}, true).last.extent[0], 3);
  EXPECT_EQ(walk({5, 1, 8}, {5, 1, 8}, {8, 8, 1}, true).last.extent[0], 1);
}

TEST(RowSpace, AFourthAxisTakesMoreGrids) {
  const Walk result = walk({2, 2, 2, 2, 1}, {2, 2, 2, 2, 1}, {1000, 100, 10, 1, 1});
  EXPECT_EQ(result.grids, 2);
  EXPECT_EQ(result.offsets, (Offsets{0, 1, 10, 11, 100, 101, 110, 111, 1000, 1001, 1010, 1011, 1100,
                                     1101, 1110, 1111}));
}

TEST(RowSpace, AnEmptyTensorHasNoGrid) { EXPECT_EQ(walk({3, 0, 8}, {8}, {1}).grids, 0); }

TEST(Rows, OnlyStridesThatFit32UnsignedBitsAreCompact) {
  EXPECT_TRUE((Rows{{}, {16, 0xFFFFFFF0, 0}}.compact()));
  EXPECT_FALSE((Rows{{}, {16, 0x100000000, 0}}.compact()));
  EXPECT_FALSE((Rows{{}, {-16, 0, 0}}.compact()));
}

}  // namespace
}  // namespace spotweld
