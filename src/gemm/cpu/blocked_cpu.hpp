// The CPU matmul for many rows: product = x @ weight^T, with both operands widened to FP32.
//
// A task owns a block of the product, and walks along K in slices. It widens a slice of x once, and
// a slice of the weight in panels of kLanes rows, transposed so that the lanes are columns of the
// product. A few rows of x at a time then sweep a panel, which stays in L1, with their sums in
// registers. Each element adds up a slice in order, and then the slices in order, so its bits
// depend on neither the size of the blocks nor the number of threads.
#pragma once

#include <cstdint>
#include <new>

#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/parallel.hpp"
#include "simd/transpose.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// An operand of `blocked_matmul`, which reads it through its Slice alone.
template <class T>
struct PlainOperand {
  Matrix matrix;

  /// Up to ProductBlock::kSlice columns of one row. It prefetches the slice that follows.
  class Slice {
   public:
    SPOTWELD_INLINE void open(const PlainOperand& operand, std::int64_t row, Span) {
      row_ = operand.matrix[row];
    }

    /// The stretch that starts `k` columns into it. Lanes past its end are not used.
    SPOTWELD_INLINE Floats load(Span slice, int k) const {
      prefetch<T>(row_, {slice.end() + k, kLanes});
      return load_as<T>(row_, stretch_at(slice.first + k, slice.end()));
    }

   private:
    Row row_;
  };
};

/// One task's part of the product. At 144 KB, it lives in the thread's workspace.
class ProductBlock {
 public:
  static constexpr int kMaxRows = 128;
  static constexpr int kMaxColumns = 128;
  static constexpr int kSlice = 128;

  template <class Operand>
  ProductBlock(const Operand& x, Span rows, const Operand& weight, Span columns, std::int64_t k)
      : rows_(rows), columns_(columns) {
    for (int panel = 0; panel * kLanes < columns.count; ++panel) {
      for (int row = 0; row < round_up(rows.count, kSweepRows); ++row) sums_[panel][row] = {};
    }
    for (std::int64_t first = 0; first < k; first += kSlice) {
      const Span slice = span_at(first, kSlice, k);
      widen_rows(x, slice);
      for (int panel = 0; panel * kLanes < columns.count; ++panel) {
        transpose_panel(weight, columns_of(panel), slice);
        for (int row = 0; row < rows.count; row += kSweepRows) sweep(panel, row, slice.count);
      }
    }
  }

  Span rows() const { return rows_; }
  Span columns() const { return columns_; }

  /// One of its stretches, by its place in the product.
  const Floats& at(std::int64_t row, Columns columns) const {
    return sums_[(columns.first - columns_.first) / kLanes][row - rows_.first];
  }

  /// Calls `run(row, columns, values)` for every stretch of the block.
  template <class Run>
  void for_each(Run run) const {
    for (int row = 0; row < rows_.count; ++row) {
      for (int panel = 0; panel * kLanes < columns_.count; ++panel) {
        run(rows_.first + row, columns_of(panel), sums_[panel][row]);
      }
    }
  }

 private:
  /// Their sums hide a multiply-add's latency, and leave registers for its operands.
  static constexpr int kSweepRows = kRegisterLanes == 16 ? 8 : kRegisterLanes == 8 ? 3 : 1;
  static constexpr int kPaddedRows = round_up(kMaxRows, kSweepRows);

  SPOTWELD_INLINE Columns columns_of(int panel) const {
    return stretch_at(columns_.first + panel * kLanes, columns_.end());
  }

  /// This and the next pad with rows of zeros.
  template <class Operand>
  __attribute__((noinline)) void widen_rows(const Operand& x, Span slice) {
    for (int row = 0; row < round_up(rows_.count, kSweepRows); ++row) {
      typename Operand::Slice source;
      if (row < rows_.count) source.open(x, rows_.first + row, slice);
      for (int k = 0; k < slice.count; k += kLanes) {
        const Floats values = row < rows_.count ? source.load(slice, k) : Floats{};
        __builtin_memcpy(&x_[row][k], &values, sizeof values);
      }
    }
  }

  template <class Operand>
  __attribute__((noinline)) void transpose_panel(const Operand& weight, Columns rows, Span slice) {
    for (int part = 0; part < kRegisters; ++part) {
      const int present = rows.count - part * kRegisterLanes;
      typename Operand::Slice sources[kRegisterLanes];
      for (int i = 0; i < kRegisterLanes && i < present; ++i) {
        sources[i].open(weight, rows.first + part * kRegisterLanes + i, slice);
      }
      for (int k = 0; k < slice.count; k += kLanes) {
        FloatRegister squares[kRegisters][kRegisterLanes];
        for (int i = 0; i < kRegisterLanes; ++i) {
          const Floats values = i < present ? sources[i].load(slice, k) : Floats{};
          for (int j = 0; j < kRegisters; ++j) squares[j][i] = values.part[j];
        }
        for (int j = 0; j < kRegisters; ++j) {
          transpose(squares[j]);
#pragma GCC unroll 16
          for (int i = 0; i < kRegisterLanes; ++i) {
            panel_[k + j * kRegisterLanes + i].part[part] = squares[j][i];
          }
        }
      }
    }
  }

  __attribute__((noinline)) void sweep(int panel, int first_row, int depth) {
    Floats sums[kSweepRows] = {};
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < kSweepRows; ++i) {
        sums[i] = fma(Floats::all(x_[first_row + i][k]), panel_[k], sums[i]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kSweepRows; ++i) {
      sums_[panel][first_row + i] = sums_[panel][first_row + i] + sums[i];
    }
  }

  Span rows_, columns_;
  Floats sums_[kMaxColumns / kLanes][kPaddedRows];
  Floats panel_[kSlice];
  alignas(Floats) float x_[kPaddedRows][kSlice];
};

static_assert(sizeof(ProductBlock) <= kWorkspaceBytes &&
              alignof(ProductBlock) <= kWorkspaceAlignment);

/// Calls `run(block)` for every block of the product, from any thread. They are `width` columns
/// wide, which is a multiple of kLanes.
template <class Operand, class Run>
void for_each_product_block(GemmShape shape, const Operand& x, const Operand& weight, int width,
                            Run run) {
  const std::int64_t down = ceil_div(shape.m, ProductBlock::kMaxRows);
  const auto height = static_cast<int>(ceil_div(shape.m, down));
  const std::int64_t tasks = down * ceil_div(shape.n, width);
  for_each_task(tasks, (shape.m + shape.n) * shape.k + shape.m * shape.n, [&](std::int64_t task) {
    const Span rows = span_at(task % down * height, height, shape.m);
    const Span columns = span_at(task / down * width, width, shape.n);
    run(*new (thread_workspace()) ProductBlock(x, rows, weight, columns, shape.k));
  });
}

/// Calls `finish(row, columns, values)` once for every stretch of the product, from any thread.
template <class Operand, class Finish>
void blocked_matmul(GemmShape shape, const Operand& x, const Operand& weight, Finish finish) {
  const std::int64_t down = ceil_div(shape.m, ProductBlock::kMaxRows);
  // Narrow blocks keep more threads busy, but each widens x, which takes as long as 16 columns.
  const auto busiest_thread = [&](int width) {
    return ceil_div(down * ceil_div(shape.n, width), thread_count()) * (width + 16);
  };
  int width = kLanes;
  for (int wider = 2 * kLanes; wider <= ProductBlock::kMaxColumns; wider += kLanes) {
    if (busiest_thread(wider) <= busiest_thread(width)) width = wider;
  }
  for_each_product_block(shape, x, weight, width,
                         [&](const ProductBlock& block) { block.for_each(finish); });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
