// The CPU matmul for many rows: product = x @ weight^T, with both operands converted to FP32.
//
// A task computes one tile of the product, and walks along K in slices. For each slice it packs x
// once, and packs the weight in panels of kLanes rows, transposed so that the SIMD lanes run along
// N. The microkernel multiplies a few rows of x by a panel, which stays in L1, with its
// accumulators in registers.
//
// Each element is summed in order within a slice, and then the slices are added in order. So its
// bits depend on neither the tile size nor the number of threads.
#pragma once

#include <cstdint>
#include <new>

#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/panel.hpp"
#include "simd/parallel.hpp"
#include "simd/transpose.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// An unquantized operand of `blocked_matmul`, which reads any operand only through its Slice.
template <class T>
struct PlainOperand {
  Matrix matrix;

  /// Up to ProductTile::kSlice columns of one row. Loading them prefetches the next slice.
  class Slice {
   public:
    SPOTWELD_INLINE void open(const PlainOperand& operand, std::int64_t row, Span) {
      row_ = operand.matrix[row];
    }

    /// Loads the chunk that starts `k` columns into the slice. Lanes past the slice's end are not
    /// used.
    SPOTWELD_INLINE Floats load(Span slice, int k) const {
      prefetch<T>(row_, {slice.end() + k, kLanes});
      return load_as<T>(row_, chunk_at(slice.first + k, slice.end()));
    }

   private:
    Row row_;
  };
};

/// One task's tile, which the constructor computes. At 144 KB it is too large for the stack, so it
/// lives in the thread's workspace.
class ProductTile {
 public:
  static constexpr int kMaxRows = 128;
  static constexpr int kMaxColumns = 128;
  static constexpr int kSlice = 128;

  template <class Operand>
  ProductTile(const Operand& x, Span rows, const Operand& weight, Span columns, std::int64_t k)
      : rows_(rows), columns_(columns) {
    for (int panel = 0; panel * kLanes < columns.count; ++panel) {
      for (int row = 0; row < round_up(rows.count, kMicroRows); ++row) acc_[panel][row] = {};
    }
    for (std::int64_t first = 0; first < k; first += kSlice) {
      const Span slice = span_at(first, kSlice, k);
      pack_x(x, slice);
      for (int panel = 0; panel * kLanes < columns.count; ++panel) {
        pack_weight_panel(weight, columns_of(panel), slice);
        for (int row = 0; row < rows.count; row += kMicroRows) microkernel(panel, row, slice.count);
      }
    }
  }

  Span rows() const { return rows_; }
  Span columns() const { return columns_; }

  /// One chunk of the tile, by its row and columns in the whole product.
  const Floats& at(std::int64_t row, Columns columns) const {
    return acc_[(columns.first - columns_.first) / kLanes][row - rows_.first];
  }

  /// Calls `run(row, columns, values)` for every chunk of the tile.
  template <class Run>
  void for_each(Run run) const {
    for (int row = 0; row < rows_.count; ++row) {
      for (int panel = 0; panel * kLanes < columns_.count; ++panel) {
        run(rows_.first + row, columns_of(panel), acc_[panel][row]);
      }
    }
  }

 private:
  static constexpr int kMicroRows = kPanelMicroRows;
  static constexpr int kPaddedRows = round_up(kMaxRows, kMicroRows);

  SPOTWELD_INLINE Columns columns_of(int panel) const {
    return chunk_at(columns_.first + panel * kLanes, columns_.end());
  }

  /// Both packing functions pad with rows of zeros.
  template <class Operand>
  __attribute__((noinline)) void pack_x(const Operand& x, Span slice) {
    for (int row = 0; row < round_up(rows_.count, kMicroRows); ++row) {
      typename Operand::Slice source;
      if (row < rows_.count) source.open(x, rows_.first + row, slice);
      for (int k = 0; k < slice.count; k += kLanes) {
        const Floats values = row < rows_.count ? source.load(slice, k) : Floats{};
        __builtin_memcpy(&x_[row * kSlice + k], &values, sizeof values);
      }
    }
  }

  template <class Operand>
  __attribute__((noinline)) void pack_weight_panel(const Operand& weight, Columns rows,
                                                   Span slice) {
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

  __attribute__((noinline)) void microkernel(int panel, int first_row, int depth) {
    Floats acc[kMicroRows] = {};
    multiply_panel(&x_[first_row * kSlice], kSlice, 1, panel_, depth, acc);
#pragma GCC unroll 8
    for (int i = 0; i < kMicroRows; ++i) {
      acc_[panel][first_row + i] = acc_[panel][first_row + i] + acc[i];
    }
  }

  Span rows_, columns_;
  Floats acc_[kMaxColumns / kLanes][kPaddedRows];
  Floats panel_[kSlice];
  alignas(Floats) float x_[kPaddedRows * kSlice];
};

static_assert(sizeof(ProductTile) <= kWorkspaceBytes &&
              alignof(ProductTile) <= kWorkspaceAlignment);

/// Calls `run(tile)` for every tile of the product, from any thread. Tiles are `width` columns
/// wide, which must be a multiple of kLanes.
template <class Operand, class Run>
void for_each_product_tile(GemmShape shape, const Operand& x, const Operand& weight, int width,
                           Run run) {
  const std::int64_t tiles_m = ceil_div(shape.m, ProductTile::kMaxRows);
  const auto height = static_cast<int>(ceil_div(shape.m, tiles_m));
  const std::int64_t tasks = tiles_m * ceil_div(shape.n, width);
  for_each_task(tasks, (shape.m + shape.n) * shape.k + shape.m * shape.n, [&](std::int64_t task) {
    const Span rows = span_at(task % tiles_m * height, height, shape.m);
    const Span columns = span_at(task / tiles_m * width, width, shape.n);
    run(*new (thread_workspace()) ProductTile(x, rows, weight, columns, shape.k));
  });
}

/// Calls `emit(row, columns, values)` once for every chunk of the product, from any thread.
template <class Operand, class Emit>
void blocked_matmul(GemmShape shape, const Operand& x, const Operand& weight, Emit emit) {
  const std::int64_t tiles_m = ceil_div(shape.m, ProductTile::kMaxRows);
  // Narrow tiles keep more threads busy, but each must pack x, which costs as much as 16 columns.
  const auto busiest_thread = [&](int width) {
    return ceil_div(tiles_m * ceil_div(shape.n, width), thread_count()) * (width + 16);
  };
  int width = kLanes;
  for (int wider = 2 * kLanes; wider <= ProductTile::kMaxColumns; wider += kLanes) {
    if (busiest_thread(wider) <= busiest_thread(width)) width = wider;
  }
  for_each_product_tile(shape, x, weight, width,
                        [&](const ProductTile& tile) { tile.for_each(emit); });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
