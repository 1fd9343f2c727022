// The CPU matmul for many rows: product = x @ weight^T, accumulated in FP32.
//
// A task computes one tile of the product, and walks along K in slices. For each slice it packs x
// once, into L2, and packs the weight in panels of kLanes rows, transposed so that the SIMD lanes
// run along N. A microkernel multiplies a few rows of x at a time by a panel, which stays in L1.
// Meanwhile the next panel is prefetched.
//
// The microkernel alone decides the order of an element's sum. So its bits depend on neither the
// tile size nor the number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gemm/cpu/microkernels_cpu.hpp"
#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/parallel.hpp"
#include "simd/prefetcher.hpp"
#include "simd/transpose.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// One task's tile, which the constructor computes. Its buffers are the thread's workspace.
template <class Microkernel, class Operand>
class BlockedTile {
 public:
  /// The widest tile of this height that the workspace has room for.
  static int max_width(int height) {
    const int rows = round_up(height, kMicroRows);
    constexpr int kRoom = kWholeWorkspaceBytes - sizeof(Floats) * kSliceWords;
    return (kRoom / static_cast<int>(sizeof(float) * rows) - kPitch) / kLanes * kLanes;
  }

  BlockedTile(const Operand& x, Span rows, const Operand& weight, Span columns, std::int64_t k)
      : rows_(rows), columns_(columns), padded_rows_(round_up(rows.count, kMicroRows)) {
    const Microkernel microkernel;
    const int panels = ceil_div(columns.count, kLanes);
    __builtin_memset(acc_, 0, sizeof(Floats) * panels * padded_rows_);
    for (std::int64_t first = 0; first < k; first += kSlice) {
      const Span slice = span_at(first, kSlice, k);
      const int steps = ceil_div(slice.count, kStepColumns);
      const int panel_steps = steps * (kPackingSteps + padded_rows_ / kMicroRows);
      pack_x(x, slice, steps);
      for (int panel = 0; panel < panels; ++panel) {
        const bool is_last = panel + 1 == panels;
        const Columns next = columns_of(is_last ? 0 : panel + 1);
        const std::int64_t next_first = is_last ? slice.end() : first;
        const Span next_rows{next.first, next_first < k ? next.count : 0};
        next_panel_ = {weight.stored, next_rows, weight.byte_of(next_first), panel_steps};
        pack_panel(weight, columns_of(panel), slice, steps);
        multiply(microkernel, acc_ + panel * padded_rows_, steps);
      }
    }
  }

  /// One chunk of the tile, by its row and columns in the whole product.
  const Floats& at(std::int64_t row, Columns columns) const {
    return acc_[(columns.first - columns_.first) / kLanes * padded_rows_ + (row - rows_.first)];
  }

  Span rows() const { return rows_; }
  Span columns() const { return columns_; }

  /// Calls `run(row, columns, values)` for every chunk of the tile.
  template <class Run>
  void for_each(Run run) const {
    for (int row = 0; row < rows_.count; ++row) {
      for (int panel = 0; panel * kLanes < columns_.count; ++panel) {
        run(rows_.first + row, columns_of(panel), acc_[panel * padded_rows_ + row]);
      }
    }
  }

 private:
  using Element = typename Operand::Element;

  static constexpr int kMicroRows = Microkernel::kRows;
  static constexpr int kSliceWords = Microkernel::kSliceWords;
  static constexpr int kPitch = Microkernel::kPitch;
  static constexpr int kSlice = kSliceWords * Microkernel::kWordColumns;
  static constexpr int kStepColumns = kStepWords * Microkernel::kWordColumns;
  /// Packing a panel counts as this many calls of the microkernel, to pace the prefetches.
  static constexpr int kPackingSteps = kRegisters;
  static constexpr int kSliceBytes = kSlice * Operand::kStoredBytes;
  static constexpr int kPrefetchRowsOfX = 4;
  static constexpr Element kZeros[kSlice] = {};

  SPOTWELD_INLINE Columns columns_of(int panel) const {
    return chunk_at(columns_.first + panel * kLanes, columns_.end());
  }

  /// One register of packed words, from word number `word` of what an operand has read.
  SPOTWELD_INLINE static FloatRegister load_words(const Element* elements, int word) {
    using T = std::conditional_t<Microkernel::kWordColumns == 1, typename Operand::Type, Float32>;
    typename T::Register stored;
    __builtin_memcpy(&stored, elements + word * Microkernel::kWordColumns, sizeof stored);
    return Microkernel::pack(T::widen(stored));
  }

  /// Both packing functions pad with rows of zeros.
  __attribute__((noinline)) void pack_x(const Operand& x, Span slice, int steps) {
    alignas(Floats) Element staging[kSlice + kLanes];
    for (int row = 0; row < padded_rows_; ++row) {
      const Element* source =
          row < rows_.count ? x.read(rows_.first + row, slice, staging) : kZeros;
      const std::int64_t ahead = (rows_.first + row + kPrefetchRowsOfX) * x.stored.stride_bytes;
      prefetch_lines<kSliceBytes, /*kToL1=*/true>(x.stored.first.data,
                                                  ahead + x.byte_of(slice.first));
      float* target = x_ + row * kPitch;
      for (int word = 0; word < steps * kStepWords; word += kRegisterLanes) {
        const FloatRegister words = load_words(source, word);
        __builtin_memcpy(target + word, &words, sizeof words);
      }
    }
  }

  __attribute__((noinline)) void pack_panel(const Operand& weight, Columns rows, Span slice,
                                            int steps) {
    alignas(Floats) Element staging[kRegisterLanes][kSlice + kLanes];
    Floats* const panel = panel_;
    for (int part = 0; part < kRegisters; ++part) {
      const Element* sources[kRegisterLanes];
      for (int i = 0, row = part * kRegisterLanes; i < kRegisterLanes; ++i, ++row) {
        sources[i] = row < rows.count ? weight.read(rows.first + row, slice, staging[i]) : kZeros;
      }
      for (int word = 0; word < steps * kStepWords; word += kRegisterLanes) {
        FloatRegister square[kRegisterLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kRegisterLanes; ++i) square[i] = load_words(sources[i], word);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kRegisterLanes; ++i) panel[word + i].part[part] = square[i];
        if (word % kStepWords == 0) next_panel_.step();
      }
    }
  }

  __attribute__((noinline, flatten)) void multiply(const Microkernel& microkernel, Floats* acc,
                                                   int steps) {
    microkernel(x_, rows_.count, panel_, steps, acc, [&] { next_panel_.step(); });
  }

  Span rows_, columns_;
  int padded_rows_;
  Floats* panel_ = static_cast<Floats*>(thread_workspace());
  float* x_ = reinterpret_cast<float*>(panel_ + kSliceWords);
  Floats* acc_ = reinterpret_cast<Floats*>(x_ + padded_rows_ * kPitch);
  RowPrefetcher<kSliceBytes> next_panel_;
};

/// A wider tile saves next to nothing, and its accumulators fill more of L2.
inline constexpr int kMaxTileWidth = 512;

struct TileSize {
  int height, width;
};

/// The size that gives the busiest thread the least work. Small tiles share the work more evenly,
/// but each packs its own operands.
template <class Microkernel, class Operand>
TileSize choose_tile_size(GemmShape shape, int width_multiple) {
  const int threads = thread_count();
  TileSize best = {Microkernel::kRows, width_multiple};
  double least_work = __builtin_inf();
  for (const int max_height : {32, 64, 128, 192, 256, 384, 512}) {
    const std::int64_t tiles_m = ceil_div(shape.m, max_height);
    const int height = round_up(static_cast<int>(ceil_div(shape.m, tiles_m)), Microkernel::kRows);
    const int fitting = BlockedTile<Microkernel, Operand>::max_width(height);
    const int max_width = fitting < kMaxTileWidth ? fitting : kMaxTileWidth;
    for (int width = width_multiple; width <= max_width; width += width_multiple) {
      const std::int64_t tiles_n = ceil_div(shape.n, width);
      const double work = static_cast<double>(ceil_div(tiles_m * tiles_n, threads)) *
                          (height * width + Microkernel::kPackingCost * (height + width));
      if (work < least_work) {
        best = {height, width};
        least_work = work;
      }
      if (tiles_n == 1) break;
    }
    if (tiles_m == 1) break;
  }
  return best;
}

/// Calls `run(tile)` for every tile of the product, from any thread. Each tile begins at a multiple
/// of `width_multiple` columns, which must be a multiple of kLanes.
template <class Microkernel, class Operand, class Run>
void blocked_matmul(GemmShape shape, const Operand& x, const Operand& weight, int width_multiple,
                    Run run) {
  const TileSize size = choose_tile_size<Microkernel, Operand>(shape, width_multiple);
  const std::int64_t tiles_m = ceil_div(shape.m, size.height);
  const std::int64_t tasks = tiles_m * ceil_div(shape.n, size.width);
  for_each_task(tasks, (shape.m + shape.n) * shape.k + shape.m * shape.n, [&](std::int64_t task) {
    const Span rows = span_at(task % tiles_m * size.height, size.height, shape.m);
    const Span columns = span_at(task / tiles_m * size.width, size.width, shape.n);
    run(BlockedTile<Microkernel, Operand>(x, rows, weight, columns, shape.k));
  });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
