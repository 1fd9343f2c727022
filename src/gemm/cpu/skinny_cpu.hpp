// The CPU matmul for up to 16 rows: product = x @ weight^T, in one pass over the weight.
//
// A task takes kLanes rows of the weight and walks along K in slices. It decodes the weight in
// registers, while it prefetches what comes next. Only x is converted ahead of time, into L1.
//
// The SIMD lanes run along K. Each element of the product has kPairs partial sums, each of which
// takes one pair of columns from every chunk, in order. A tree adds them up at the end. Neither the
// slice width nor the microkernel's shape affects that order, so a row has the same bits whatever
// rows are beside it.
#pragma once

#include <array>
#include <cstdint>
#include <new>

#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/column_pairs.hpp"
#include "simd/parallel.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// One task's tile of the product, which the constructor computes. `X` is read as a PlainOperand
/// is, and `Weight` is one of those in skinny_weights_cpu.hpp.
template <class X, class Weight>
class SkinnyTile {
 public:
  SkinnyTile(GemmShape shape, const X& x, const Weight& source, Columns columns)
      : x_(x),
        decoder_(source, columns),
        rows_(static_cast<int>(shape.m)),
        columns_(columns.count) {
    const Matrix& weight = source.stored;
    // The microkernel may reach past the last row.
    __builtin_memset(partials_, 0, round_up(rows_, kMicroRows) * sizeof partials_[0]);

    const std::int64_t in_place = weight.first.step == 1 ? shape.k / kLanes * kLanes : 0;
    // One row is bound by memory alone, and is fastest with long slices.
    const int widest = rows_ == 1 ? kMaxSlice : kSlice;
    // The slices are equal, because each prefetches only as much as it reads.
    const std::int64_t slices = in_place > widest ? ceil_div(in_place, widest) : 1;
    const auto width = static_cast<int>(round_up(ceil_div(in_place, slices), kLanes));
    for (std::int64_t first = 0; first < in_place; first += width) {
      const Span slice = span_at(first, width, in_place);
      // The last slice prefetches the first slice of the next task, which is usually this thread's.
      const std::int64_t next =
          slice.end() < in_place ? width * kSize : kLanes * weight.stride_bytes - first * kSize;
      decoder_.open(slice);
      add_slice(slice, {weight[columns.first].data + first * kSize, weight.stride_bytes, next});
    }
    // What is left is a partial chunk, or all of a weight whose rows are not contiguous.
    for (std::int64_t first = in_place; first < shape.k; first += kLanes) {
      const Columns chunk = chunk_at(first, shape.k);
      Element staging[kLanes][kLanes];
      for (int n = 0; n < columns_; ++n) gather(weight[columns.first + n], chunk, staging[n]);
      decoder_.open({first, chunk.count});
      add_slice({first, chunk.count}, {reinterpret_cast<std::byte*>(staging), sizeof staging[0]});
    }
  }

  /// Reduces the partial sums of one row of x to its kLanes outputs.
  Floats row(int index) const {
    Floats acc[kPairs];
    __builtin_memcpy(acc, partials_[index], sizeof acc);
    for (int count = kPairs / 2; count > 0; count /= 2) {
      for (int i = 0; i < count; ++i) {
        unzip(acc[2 * i], acc[2 * i + 1]);
        acc[i] = acc[2 * i] + acc[2 * i + 1];
      }
    }
    return acc[0];
  }

 private:
  using Element = typename Weight::Element;
  using Pairs = typename Weight::Pairs;

  static constexpr std::int64_t kSize = sizeof(Element), kChunkBytes = kLanes * kSize;
  static constexpr int kSlice = 512 * sizeof(ColumnPairs) / sizeof(Pairs);
  /// The most rows of x whose accumulators, for two rows of the weight, fit in registers.
  static constexpr int kMicroRows = kRegisterLanes == 16 ? 8 : 4;
  static constexpr int kMaxSlice = kSlice * kMicroRows;
  /// Up to this many rows of x are bound by memory. They prefetch into L2, which has room for more
  /// outstanding misses than L1.
  static constexpr int kFewRows = kMicroRows / 2;
  /// How far ahead they prefetch, for each row of x. The narrower an element, the longer a cache
  /// line takes to decode, and the less the hardware prefetcher helps.
  static constexpr int kPrefetchBytes = 2048 / kSize;

  /// The task's weight rows within one slice. Each is contiguous and a whole number of chunks.
  struct Weights {
    const std::byte* first;
    std::int64_t stride_bytes;
    std::int64_t ahead_bytes = 0;  ///< The distance to what this pass prefetches of the next slice.
  };

  /// Some of a microkernel's chunks, and their prefetch distance.
  struct Stretch {
    std::int64_t begin, end, ahead_bytes;
  };

  /// Many rows of x prefetch the next slice. A few prefetch within their rows of the weight, and
  /// near the end of those, the start of the rows that the next microkernel reads.
  template <int kRows, int kColumns>
  SPOTWELD_INLINE auto stretches(const Weights& weights, int column, int chunks) const {
    if constexpr (kRows > kFewRows) {
      return std::array{Stretch{0, chunks, weights.ahead_bytes}};
    } else {
      constexpr int kChunks = kRows * kPrefetchBytes / kChunkBytes;
      const int turn = chunks > kChunks ? chunks - kChunks : 0;
      const std::int64_t next = column + kColumns < columns_
                                    ? kColumns * weights.stride_bytes
                                    : weights.ahead_bytes - column * weights.stride_bytes;
      return std::array{Stretch{0, turn, kChunks * kChunkBytes},
                        Stretch{turn, chunks, next - turn * kChunkBytes}};
    }
  }

  /// Covers the rows of x in as few passes as possible, with the smallest microkernel that does so.
  template <int kRows = kMicroRows>
  void add_slice(Span slice, Weights weights) {
    const int passes = ceil_div(rows_, kMicroRows);
    if constexpr (constexpr int kLower = kRows > 2 ? kRows - 2 : 1; kRows > 1) {
      if (passes * kLower >= rows_) return add_slice<kLower>(slice, weights);
    }
    constexpr int kColumns = kRows <= kFewRows ? 4 : 2;
    const int chunks = ceil_div(slice.count, kLanes);
    // The passes share the prefetching. A few rows take one, and saying so spares registers.
    const int prefetch_stride = kChunkBytes / (kRows <= kFewRows ? 1 : passes);
    for (int row = 0; row < rows_; row += kRows) {
      widen_rows(row, kRows, slice);
      decoder_.with_decode([&](auto decode) {
        for (int column = 0; column < columns_; column += kColumns) {
          for (int part = 0; part < kPairRegisters; ++part) {
            microkernel<kRows, kColumns>(decode, row, column, part, weights, chunks,
                                         prefetch_stride);
          }
        }
      });
      weights.ahead_bytes += chunks * prefetch_stride;
    }
  }

  /// Converts `count` rows of a slice of x to pairs. Rows past the end repeat the last one.
  __attribute__((noinline)) void widen_rows(int first_row, int count, Span slice) {
    alignas(Floats) typename X::Element staging[kSlice + kLanes];
    for (int m = 0; m < count; ++m) {
      const int row = first_row + m < rows_ ? first_row + m : rows_ - 1;
      for (int first = 0; first < slice.count; first += kSlice) {
        const Span piece = span_at(slice.first + first, kSlice, slice.end());
        const auto* elements = x_.read(row, piece, staging);
        for (int k = 0; k < piece.count; k += kLanes) {
          for (int part = 0; part < kPairRegisters; ++part) {
            widened_[part][(first + k) / kLanes * count + m] = Weight::pairs_of(elements + k, part);
          }
        }
      }
    }
  }

  template <int kRows, int kColumns, class Decode>
  SPOTWELD_INLINE void microkernel(Decode decode, int row, int column, int part,
                                   const Weights& weights, int chunks, int prefetch_stride) {
    const std::byte* sources[kColumns];
    FloatRegister acc[kColumns][kRows];
#pragma GCC unroll 4
    for (int n = 0; n < kColumns; ++n) {
      sources[n] = weights.first + (column + n < columns_ ? column + n : 0) * weights.stride_bytes;
#pragma GCC unroll 8
      for (int m = 0; m < kRows; ++m) acc[n][m] = partials_[row + m][column + n][part];
    }

    for (const Stretch& stretch : stretches<kRows, kColumns>(weights, column, chunks)) {
      for (std::int64_t i = stretch.begin; i < stretch.end; ++i) {
        Pairs w[kColumns];
#pragma GCC unroll 4
        for (int n = 0; n < kColumns; ++n) {
          w[n] = decode(sources[n] + i * kChunkBytes, part, column + n, i);
          prefetch_lines<kChunkBytes, /*kToL1=*/(kRows > kFewRows)>(
              sources[n], stretch.ahead_bytes + i * prefetch_stride);
        }
#pragma GCC unroll 8
        for (int m = 0; m < kRows; ++m) {
          const Pairs x = keep_in_register(widened_[part][i * kRows + m]);
#pragma GCC unroll 4
          for (int n = 0; n < kColumns; ++n) acc[n][m] = add_products(x, w[n], acc[n][m]);
        }
      }
    }

#pragma GCC unroll 4
    for (int n = 0; n < kColumns; ++n) {
#pragma GCC unroll 8
      for (int m = 0; m < kRows; ++m) partials_[row + m][column + n][part] = acc[n][m];
    }
  }

  FloatRegister partials_[kMaxSkinnyRows][kLanes][kPairRegisters];
  Pairs widened_[kPairRegisters][kMaxSlice / kLanes];
  const X& x_;
  typename Weight::template Decoder<kMaxSlice> decoder_;
  int rows_, columns_;
};

/// Computes some columns of the product. The tile is too large for the stack, so it lives in the
/// thread's workspace.
template <class X, class Weight>
const auto& skinny_tile(GemmShape shape, const X& x, const Weight& weight, Columns columns) {
  using Tile = SkinnyTile<X, Weight>;
  static_assert(sizeof(Tile) <= kWorkspaceBytes);
  static_assert(alignof(Tile) <= kWorkspaceAlignment);
  return *new (thread_workspace()) Tile(shape, x, weight, columns);
}

/// Calls `emit(row, columns, values)` once for every chunk of the product, from any thread.
template <class X, class Weight, class Emit>
void skinny_matmul(GemmShape shape, const X& x, const Weight& weight, Emit emit) {
  for_each_task(ceil_div(shape.n, kLanes), shape.n * (shape.k + shape.m), [&](std::int64_t task) {
    const Columns columns = chunk_at(task * kLanes, shape.n);
    const auto& tile = skinny_tile(shape, x, weight, columns);
    for (int row = 0; row < shape.m; ++row) emit(row, columns, tile.row(row));
  });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
