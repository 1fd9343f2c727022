// The CPU matmul for up to 16 rows of bfloat16 on AMX, in one pass over the weight.
//
// It computes the transposed product, weight @ x^T. The weight is then AMX's left operand, whose
// tiles load straight from its rows, and only x must be packed. Each row of x is one column of the
// right operand and of the result, so it has the same bits whatever rows are beside it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/cpu/plain_operand_cpu.hpp"
#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/amx.hpp"
#include "simd/transpose.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// One thread's share of the product. It keeps a slice of x, usually all of it, in the workspace.
class AmxSkinnyProduct {
 public:
  AmxSkinnyProduct(GemmShape shape, const GridRows& x, const Matrix& weight)
      : x_{x}, weight_{weight}, k_(shape.k), rows_(static_cast<int>(shape.m)) {}

  /// Sets `product[row]` to some columns of the product, for each row of x.
  void multiply(Columns columns, Floats (&product)[kMaxSkinnyRows]) {
    // The last chunk of x is followed by the rest of a tile's row.
    constexpr int kRoom = kWholeWorkspaceBytes - kTileBytes;
    const int width = kRoom / (rows_ * kTileBytes) * kLanes;
    tiles_.zero<0>();
    tiles_.zero<1>();
    for (std::int64_t first = 0; first < k_; first += width) {
      const Span slice = span_at(first, width, k_);
      if (first != packed_first_) pack_x(slice);
      add_slice<0>(span_at(columns.first, kTileRows, columns.first + columns.count), slice);
      if (columns.count > kTileRows) {
        add_slice<1>({columns.first + kTileRows, columns.count - kTileRows}, slice);
      }
    }
    FloatRegister squares[kRegisters][kRegisterLanes];
    tiles_.store<0>(squares[0], kTileBytes);
    tiles_.store<1>(squares[1], kTileBytes);
    for (int part = 0; part < kRegisters; ++part) {
      transpose(squares[part]);
      for (int row = 0; row < rows_; ++row) product[row].part[part] = squares[part][row];
    }
  }

 private:
  using Element = BFloat16::Element;

  static constexpr int kTileRows = 16, kTileBytes = 64;
  static constexpr int kPrefetchChunks = 8;

  /// Writes the rows' words for each pair of columns together. With fewer than 16 rows, the rows of
  /// a tile overlap in memory, and the result's other columns are never used.
  void pack_x(Span slice) {
    Row rows[kMaxSkinnyRows];
    for (int row = 0; row < rows_; ++row) rows[row] = x_.stored[row];
    std::uint32_t* target = packed_;
    for (std::int64_t first = slice.first; first < slice.end(); first += kLanes) {
      const Columns chunk = chunk_at(first, slice.end());
      if (rows_ == 1) {  // One row is in that order already.
        const FloatRegister words = load_chunk(rows[0], chunk);
        __builtin_memcpy(target, &words, sizeof words);
        target += kRegisterLanes;
        continue;
      }
      FloatRegister square[kRegisterLanes] = {};
      for (int row = 0; row < rows_; ++row) square[row] = load_chunk(rows[row], chunk);
      transpose(square);
      for (const FloatRegister& words : square) {
        __builtin_memcpy(target, &words, sizeof words);
        target += rows_;
      }
    }
    packed_first_ = slice.first;
  }

  /// The bits of a chunk, padded with zeros.
  SPOTWELD_INLINE static FloatRegister load_chunk(const Row& row, Columns chunk) {
    Element staging[2 * kLanes];
    const Element* elements =
        PlainOperand<BFloat16>::read(row, {chunk.first, chunk.count}, staging);
    FloatRegister words;
    __builtin_memcpy(&words, elements, sizeof words);
    return words;
  }

  /// Adds up to 16 rows of the weight times a slice of x to tile kSums.
  template <int kSums>
  void add_slice(Span rows, Span slice) {
    const Matrix& weight = weight_.stored;
    const std::int64_t stride = weight.stride_bytes;
    const std::byte* source = weight[rows.first].data + weight_.byte_of(slice.first);
    const bool is_whole = rows.count == kTileRows && weight.first.step == 1;
    const int in_place = is_whole ? slice.count / kLanes : 0;
    const std::int64_t x_stride = rows_ * std::int64_t{sizeof *packed_};
    const auto x_of = [&](int chunk) { return packed_ + chunk * kTileRows * rows_; };

    // Near the end of these rows, it prefetches the start of the next 16.
    const auto prefetch = [&](int chunk) {
      const int ahead = chunk + (kPrefetchChunks < in_place ? kPrefetchChunks : in_place);
      const std::int64_t offset =
          ahead < in_place ? std::int64_t{ahead} * kTileBytes
                           : std::int64_t{ahead - in_place} * kTileBytes + kTileRows * stride;
      for (int i = 0; i < kTileRows; ++i) prefetch_lines<kTileBytes>(source, offset + i * stride);
    };

    int chunk = 0;
    // Tiles are not renamed, so a load can overlap only a product of other tiles.
    for (; chunk + 2 <= in_place; chunk += 2) {
      prefetch(chunk);
      add<kSums, 4, 5>(source + chunk * kTileBytes, stride, x_of(chunk), x_stride);
      prefetch(chunk + 1);
      add<kSums, 6, 7>(source + (chunk + 1) * kTileBytes, stride, x_of(chunk + 1), x_stride);
    }
    for (; chunk * kLanes < slice.count; ++chunk) {
      const Columns columns = chunk_at(slice.first + chunk * kLanes, slice.end());
      FloatRegister staging[kTileRows] = {};
      for (int i = 0; i < rows.count; ++i) staging[i] = load_chunk(weight[rows.first + i], columns);
      add<kSums, 4, 5>(staging, kTileBytes, x_of(chunk), x_stride);
    }
  }

  template <int kSums, int kWeight, int kX>
  SPOTWELD_INLINE void add(const void* weight, std::int64_t stride, const void* x,
                           std::int64_t x_stride) const {
    tiles_.load<kWeight>(weight, stride);
    tiles_.load<kX>(x, x_stride);
    tiles_.add_product<kSums, kWeight, kX>();
  }

  AmxTiles tiles_;
  PlainOperand<BFloat16, GridRows> x_;
  PlainOperand<BFloat16> weight_;
  std::int64_t k_;
  int rows_;
  std::uint32_t* packed_ = static_cast<std::uint32_t*>(thread_workspace());
  std::int64_t packed_first_ = -1;  ///< The first column of the slice in `packed_`.
};

/// Calls `emit(row, columns, values)` once for every chunk of the product, from any thread.
template <class Emit>
void amx_skinny_matmul(GemmShape shape, const GridRows& x, const Matrix& weight, Emit emit) {
  const auto run = [&](std::int64_t begin, std::int64_t end) {
    AmxSkinnyProduct product(shape, x, weight);
    for (std::int64_t task = begin; task < end; ++task) {
      const Columns columns = chunk_at(task * kLanes, shape.n);
      Floats values[kMaxSkinnyRows];
      product.multiply(columns, values);
      for (int row = 0; row < shape.m; ++row) emit(row, columns, values[row]);
    }
  };
  for_each_range(ceil_div(shape.n, kLanes), shape.n * (shape.k + shape.m), run);
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
