// The CPU matmul for a few rows: product = x @ weight^T, in one pass over the weight.
//
// A task owns kLanes rows of the weight, and widens them in registers as they arrive. Only x is
// widened ahead, in slices that stay in L1. The lanes run along K: an element of the product has
// kPartials sums, each of which takes two columns from every kLanes, in order, and a tree adds them
// at the end. Neither the slices nor the tiles show in that order, so a row has the same bits
// whatever rows are beside it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/parallel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// One task's part of the product. It takes about 64 KB of the stack.
template <class T>
class SkinnyBlock {
 public:
  SkinnyBlock(const Matrix& x, const Matrix& weight, GemmShape shape, Columns columns)
      : weight_(weight), columns_(columns), rows_(static_cast<int>(shape.m)) {
    __builtin_memset(partials_, 0, rows_ * sizeof partials_[0]);
    const std::int64_t whole = weight.first.step == 1 ? shape.k / kLanes * kLanes : 0;
    const int depth = kWidenedFloats / rows_ / kLanes * kLanes;
    for (std::int64_t first = 0; first < whole; first += depth) {
      add_slice(x, span_at(first, depth, whole));
    }
    for (std::int64_t first = whole; first < shape.k; first += kLanes) {
      add_gathered(x, stretch_at(first, shape.k));
    }
  }

  /// Adds up the partial sums of a row.
  Floats take_row(int row) {
    Floats sums[kPartials];
    __builtin_memcpy(sums, partials_[row], sizeof sums);
    for (int count = kPartials / 2; count > 0; count /= 2) {
      for (int i = 0; i < count; ++i) {
        unzip(sums[2 * i], sums[2 * i + 1]);
        sums[i] = sums[2 * i] + sums[2 * i + 1];
      }
    }
    return sums[0];
  }

 private:
  using Element = typename T::Element;

  static constexpr int kPartials = kLanes / 2;
  static constexpr int kParts = kPartials / kRegisterLanes;
  static constexpr int kWidenedFloats = 8192;
  static constexpr int kAhead = 4;
  /// The most rows of x in a tile of sums that stays in registers.
  static constexpr int kTileRows = kRegisterLanes == 16 ? 8 : 4;

  /// The two columns that each of a register of partial sums takes from a stretch.
  struct Pair {
    FloatRegister first, second;
  };

  SPOTWELD_INLINE static Pair widen(const Element* stretch, int part) {
    const Element* source = stretch + 2 * kRegisterLanes * part;
    if constexpr (std::is_same_v<T, BFloat16>) {  // Neighbours, which need no shuffle.
      WordRegister words;
      __builtin_memcpy(&words, source, sizeof words);
      return {reinterpret_cast<FloatRegister>(words << 16),
              reinterpret_cast<FloatRegister>(words & 0xFFFF0000)};
    } else {
      typename T::Register first, second;
      __builtin_memcpy(&first, stretch + kRegisterLanes * part, sizeof first);
      __builtin_memcpy(&second, stretch + kRegisterLanes * part + kPartials, sizeof second);
      return {T::widen(first), T::widen(second)};
    }
  }

  /// Leaves the rows' pairs side by side, so that a tile reads them at fixed offsets.
  __attribute__((noinline)) void widen_rows(const Matrix& x, Span slice) {
    const int stretches = ceil_div(slice.count, kLanes);
    for (int row = 0; row < rows_; ++row) {
      const Row source = x[row];
      for (int i = 0; i < stretches; ++i) {
        const Columns at = stretch_at(slice.first + i * kLanes, slice.end());
        Element staging[kLanes];
        const bool direct = source.step == 1 && at.count == kLanes;
        if (!direct) gather(source, at, staging);
        for (int part = 0; part < kParts; ++part) {
          x_[(part * stretches + i) * rows_ + row] =
              widen(direct ? source.as<Element>() + at.first : staging, part);
        }
      }
    }
  }

  void add_slice(const Matrix& x, Span slice) {
    widen_rows(x, slice);
    const Element* weights[kLanes + kAhead];
    for (int i = 0; i < kLanes + kAhead; ++i) {
      const int row = i % kLanes < columns_.count ? i % kLanes : 0;
      weights[i] = weight_[columns_.first + row].template as<Element>() + slice.first +
                   i / kLanes * slice.count;
    }
    add_tiles(weights, slice.count / kLanes);
  }

  /// For a stretch that is ragged, or has a stride.
  void add_gathered(const Matrix& x, Columns stretch) {
    widen_rows(x, {stretch.first, stretch.count});
    Element staging[kLanes][kLanes];
    const Element* weights[kLanes + kAhead];
    for (int i = 0; i < columns_.count; ++i)
      gather(weight_[columns_.first + i], stretch, staging[i]);
    for (int i = 0; i < kLanes + kAhead; ++i) weights[i] = staging[i < columns_.count ? i : 0];
    add_tiles(weights, 1);
  }

  template <int kRows = kTileRows>
  void add_tiles(const Element* const* weights, int stretches) {
    const int tiles = ceil_div(rows_, kTileRows);
    if constexpr (kRows > 1) {
      if (ceil_div(rows_, tiles) < kRows) return add_tiles<kRows - 1>(weights, stretches);
    }
    constexpr int kColumns = kRegisterLanes == 16 && kRows <= 4 ? 4 : 2;
    for (int column = 0; column < columns_.count; column += kColumns) {
      for (int tile = 0; tile < tiles; ++tile) {
        add_tile<kRows, kColumns>(weights, stretches, tile * kRows, column, tile, tiles);
      }
    }
  }

  template <int kRows, int kColumns>
  __attribute__((noinline)) void add_tile(const Element* const* weights, int stretches, int row,
                                          int column, int tile, int tiles) {
    const int pace = kLanes / tiles;
    for (int part = 0; part < kParts; ++part) {
      FloatRegister sums[kRows][kColumns];
#pragma GCC unroll 8
      for (int m = 0; m < kRows; ++m)
#pragma GCC unroll 8
        for (int n = 0; n < kColumns; ++n) sums[m][n] = partials_[row + m][column + n][part];
      const Pair* x = x_ + part * stretches * rows_ + row;
      for (int i = 0; i < stretches; ++i, x += rows_) {
        Pair w[kColumns];
#pragma GCC unroll 8
        for (int n = 0; n < kColumns; ++n) {
          w[n] = widen(weights[column + n] + i * kLanes, part);
          for (unsigned line = 0; line < kLanes; line += 64 / sizeof(Element))
            __builtin_prefetch(weights[column + n + kAhead] + (tile * stretches + i) * pace + line,
                               0, 2);
        }
#pragma GCC unroll 8
        for (int m = 0; m < kRows; ++m) {
          Pair v = x[m];
#pragma GCC unroll 8
          for (int n = 0; n < kColumns; ++n) {
            sums[m][n] =
                multiply_add(v.second, w[n].second, multiply_add(v.first, w[n].first, sums[m][n]));
          }
        }
      }
#pragma GCC unroll 8
      for (int m = 0; m < kRows; ++m)
#pragma GCC unroll 8
        for (int n = 0; n < kColumns; ++n) partials_[row + m][column + n][part] = sums[m][n];
    }
  }

  Matrix weight_;
  Columns columns_;
  int rows_;
  FloatRegister partials_[kMaxSkinnyRows][kLanes][kParts];
  Pair x_[kWidenedFloats / (2 * kRegisterLanes) + kTileRows];
};

/// Calls `finish(row, columns, values)` once for every stretch of the product, from any thread.
template <class T, class Finish>
void skinny_matmul(GemmShape shape, const Matrix& x, const Matrix& weight, Finish finish) {
  for_each_task(ceil_div(shape.n, kLanes), shape.n * (shape.k + shape.m), [&](std::int64_t task) {
    const Columns columns = stretch_at(task * kLanes, shape.n);
    SkinnyBlock<T> block(x, weight, shape, columns);
    for (int row = 0; row < shape.m; ++row) finish(row, columns, block.take_row(row));
  });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
