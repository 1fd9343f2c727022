// The CPU matmul for a few rows: product = x @ weight^T, in one pass over the weight.
//
// A task owns kLanes rows of the weight and walks along K in slices, widening the weight in
// registers while it prefetches the next slice. Only x is widened ahead, into L1. The lanes run
// along K: an element of the product has kPartials sums, each of which takes two columns of every
// stretch in order, and a tree adds them at the end. Neither the slices nor the tiles show in that
// order, so a row has the same bits whatever rows are beside it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/parallel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// One task's part of the product. It takes 48 KB of the stack.
template <class T>
class SkinnyBlock {
 public:
  SkinnyBlock(GemmShape shape, const GridRows& x, const Matrix& weight, Columns columns)
      : x_(x), rows_(static_cast<int>(shape.m)), columns_(columns.count) {
    // Tiles may reach past the last row.
    __builtin_memset(partials_, 0, round_up(rows_, kTileRows) * sizeof partials_[0]);

    const std::int64_t in_place = weight.first.step == 1 ? shape.k / kLanes * kLanes : 0;
    // One row is bound by memory alone, which is fastest in long runs with a short lead.
    const int width = rows_ == 1 ? kSlice * kTileRows : kSlice;
    for (std::int64_t first = 0; first < in_place; first += width) {
      const Span slice = span_at(first, width, in_place);
      // After the last slice comes the first of the next task, which is usually this thread's.
      const std::int64_t next =
          slice.end() < in_place ? kSlice * kSize : kLanes * weight.stride_bytes - first * kSize;
      add_slice(slice, {weight[columns.first].data + first * kSize, weight.stride_bytes,
                        rows_ == 1 ? kShortLeadBytes : next});
    }
    for (std::int64_t first = in_place; first < shape.k; first += kLanes) {
      const Columns stretch = stretch_at(first, shape.k);
      Element staging[kLanes][kLanes];
      for (int n = 0; n < columns_; ++n) gather(weight[columns.first + n], stretch, staging[n]);
      add_slice({first, stretch.count}, {reinterpret_cast<std::byte*>(staging), sizeof staging[0]});
    }
  }

  Floats row(int index) const {
    Floats sums[kPartials];
    __builtin_memcpy(sums, partials_[index], sizeof sums);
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

  static constexpr std::int64_t kSize = sizeof(Element);
  static constexpr int kSlice = 512;
  static constexpr std::int64_t kShortLeadBytes = 1024;
  static constexpr int kPartials = kLanes / 2;
  static constexpr int kParts = kPartials / kRegisterLanes;
  /// The most rows of x whose sums with two rows of the weight stay in registers.
  static constexpr int kTileRows = kRegisterLanes == 16 ? 8 : 4;

  /// The task's rows of a slice of the weight, each contiguous and a whole number of stretches.
  struct Weights {
    const std::byte* first;
    std::int64_t stride_bytes;
    std::int64_t ahead_bytes = 0;  ///< To the memory that is to be prefetched.
  };

  /// The two columns of a stretch that each lane of a register of partial sums takes.
  struct Pair {
    FloatRegister first, second;
  };

  SPOTWELD_INLINE static Pair widen(const void* stretch, int part) {
    const auto* elements = static_cast<const Element*>(stretch);
    if constexpr (std::is_same_v<T, BFloat16>) {  // Neighbours, as those need no shuffle.
      WordRegister words;
      __builtin_memcpy(&words, elements + 2 * kRegisterLanes * part, sizeof words);
      return {reinterpret_cast<FloatRegister>(words << 16),
              reinterpret_cast<FloatRegister>(words & 0xFFFF0000)};
    } else {
      typename T::Register first, second;
      __builtin_memcpy(&first, elements + kRegisterLanes * part, sizeof first);
      __builtin_memcpy(&second, elements + kRegisterLanes * part + kPartials, sizeof second);
      return {T::widen(first), T::widen(second)};
    }
  }

  /// Covers the rows in as few passes as it can, with the lowest tile that does so.
  template <int kRows = kTileRows>
  void add_slice(Span slice, Weights weights) {
    const int passes = ceil_div(rows_, kTileRows);
    if constexpr (constexpr int kLower = kRows > 2 ? kRows - 2 : 1; kRows > 1) {
      if (passes * kLower >= rows_) return add_slice<kLower>(slice, weights);
    }
    constexpr int kColumns = kRows <= kTileRows / 2 ? 4 : 2;
    const int stretches = ceil_div(slice.count, kLanes);
    const int pace = kLanes * kSize / passes;  // The passes share the prefetching.
    for (int row = 0; row < rows_; row += kRows) {
      widen_rows(row, kRows, slice);
      for (int column = 0; column < columns_; column += kColumns) {
        for (int part = 0; part < kParts; ++part) {
          add_tile<kRows, kColumns>(row, column, part, weights, stretches, pace);
        }
      }
      weights.ahead_bytes += stretches * pace;
    }
  }

  /// Past the last row, it repeats that row.
  __attribute__((noinline)) void widen_rows(int first_row, int count, Span slice) {
    for (int m = 0; m < count; ++m) {
      const Row source = x_[first_row + m < rows_ ? first_row + m : rows_ - 1];
      const auto put = [&](int stretch, const Element* elements) {
        for (int part = 0; part < kParts; ++part) {
          widened_[part][stretch * count + m] = widen(elements, part);
        }
      };
      const int in_place = source.step == 1 ? slice.count / kLanes : 0;
      for (int i = 0; i < in_place; ++i) put(i, source.as<Element>() + slice.first + i * kLanes);
      for (int i = in_place; i * kLanes < slice.count; ++i) {
        Element staging[kLanes];
        gather(source, stretch_at(slice.first + i * kLanes, slice.end()), staging);
        put(i, staging);
      }
    }
  }

  template <int kRows, int kColumns>
  SPOTWELD_INLINE void add_tile(int row, int column, int part, const Weights& weights,
                                int stretches, int pace) {
    const std::byte* sources[kColumns];
    FloatRegister sums[kColumns][kRows];
#pragma GCC unroll 4
    for (int n = 0; n < kColumns; ++n) {
      sources[n] = weights.first + (column + n < columns_ ? column + n : 0) * weights.stride_bytes;
#pragma GCC unroll 8
      for (int m = 0; m < kRows; ++m) sums[n][m] = partials_[row + m][column + n][part];
    }

    for (std::int64_t i = 0; i < stretches; ++i) {
      Pair w[kColumns];
#pragma GCC unroll 4
      for (int n = 0; n < kColumns; ++n) {
        w[n] = widen(sources[n] + i * kLanes * kSize, part);
        prefetch_lines<kLanes * kSize, /*kToL1=*/true>(sources[n], weights.ahead_bytes + i * pace);
      }
#pragma GCC unroll 8
      for (int m = 0; m < kRows; ++m) {
        const Pair& x = widened_[part][i * kRows + m];
        const FloatRegister first = loaded_once(x.first), second = loaded_once(x.second);
#pragma GCC unroll 4
        for (int n = 0; n < kColumns; ++n) {
          sums[n][m] = multiply_add(first, w[n].first, sums[n][m]);
          sums[n][m] = multiply_add(second, w[n].second, sums[n][m]);
        }
      }
    }

#pragma GCC unroll 4
    for (int n = 0; n < kColumns; ++n) {
#pragma GCC unroll 8
      for (int m = 0; m < kRows; ++m) partials_[row + m][column + n][part] = sums[n][m];
    }
  }

  FloatRegister partials_[kMaxSkinnyRows][kLanes][kParts];
  Pair widened_[kParts][kSlice / kLanes * kTileRows];
  const GridRows& x_;
  int rows_, columns_;
};

/// Calls `finish(row, columns, values)` once for every stretch of the product, from any thread.
template <class T, class Finish>
void skinny_matmul(GemmShape shape, const GridRows& x, const Matrix& weight, Finish finish) {
  for_each_task(ceil_div(shape.n, kLanes), shape.n * (shape.k + shape.m), [&](std::int64_t task) {
    const Columns columns = stretch_at(task * kLanes, shape.n);
    const SkinnyBlock<T> block(shape, x, weight, columns);
    for (int row = 0; row < shape.m; ++row) finish(row, columns, block.row(row));
  });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
