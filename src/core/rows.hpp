// Tensors as a row kernel sees them: a grid of rows, the same for every operand, and for each
// operand the strides that find its rows. Broadcasting is a stride of zero.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/common.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Enough for [batch, frame, token] with a different operand broadcast along each.
inline constexpr int kRowAxes = 3;

/// A row's place in the grid, innermost axis first.
template <class Int>
struct RowIndexOf {
  Int along[kRowAxes];
};

using RowIndex = RowIndexOf<std::int64_t>;

/// For grids and strides that are compact(). An address then costs one multiply-add for each axis.
using CompactRowIndex = RowIndexOf<std::uint32_t>;

struct RowGrid {
  static constexpr std::int64_t kCompactWidth = 1 << 26;

  std::int64_t extent[kRowAxes];
  std::int64_t rows;
  std::int64_t width;

  template <class Int>
  SPOTWELD_INLINE RowIndexOf<Int> locate(Int row) const {
    const auto first = static_cast<Int>(extent[0]);
    const auto second = static_cast<Int>(extent[1]);
    if (row < first) return {row, 0, 0};
    const Int outer = row / first;
    if (outer < second) return {row % first, outer, 0};
    return {row % first, outer % second, outer / second};
  }

  bool compact() const { return rows < (1 << 30) && width < kCompactWidth; }
};

/// One row of an operand.
struct Row {
  std::byte* data = nullptr;
  std::int64_t step = 1;  ///< Elements from one column to the next.
  DType dtype = DType::kFloat32;
  bool present = false;

  template <class T>
  SPOTWELD_INLINE T* as() const {
    return reinterpret_cast<T*>(data);
  }
  SPOTWELD_INLINE explicit operator bool() const { return present; }

  /// An element of a row of int32 or int64.
  SPOTWELD_INLINE std::int64_t index_at(std::int64_t column) const {
    return dtype == DType::kInt64 ? as<std::int64_t>()[column * step]
                                  : as<std::int32_t>()[column * step];
  }

  /// Contiguous, and starting on a multiple of `bytes`. So is an absent row.
  SPOTWELD_INLINE bool aligned_to(unsigned bytes) const {
    return step == 1 && reinterpret_cast<std::uintptr_t>(data) % bytes == 0;
  }
};

/// All rows of an operand.
struct Rows {
  Row first;
  std::int64_t stride_bytes[kRowAxes] = {};

  template <class Int>
  SPOTWELD_INLINE Row operator[](const RowIndexOf<Int>& index) const {
    Row row = first;
    for (int axis = 0; axis < kRowAxes; ++axis) {
      row.data += std::int64_t{index.along[axis]} * static_cast<Int>(stride_bytes[axis]);
    }
    return row;
  }
  SPOTWELD_INLINE explicit operator bool() const { return first.present; }

  bool aligned_to(unsigned bytes) const;
  /// The strides fit in a CompactRowIndex's 32 unsigned bits.
  bool compact() const;
  /// Each row of the grid is the same step from the one before it.
  bool evenly_spaced(const RowGrid& grid) const;
  /// All rows along the innermost axis are the same memory.
  SPOTWELD_INLINE bool broadcast() const { return stride_bytes[0] == 0; }
};

/// A tensor with at most kRowAxes leading dimensions, each of which becomes an axis of the grid.
Rows unmerged_rows(const TensorView& tensor);

/// The first row of a tensor, or an absent row.
Row first_row(const std::optional<TensorView>& tensor);

/// The address of a one-element float32 tensor, or null.
const float* scalar_address(const std::optional<TensorView>& tensor);

/// Maps the leading dimensions of a call's tensors onto a RowGrid, merging those that all operands
/// step through evenly.
class RowSpace {
 public:
  /// `shape` is [..., width], and every operand broadcasts to its leading dimensions.
  explicit RowSpace(const Dims& shape) : shape_(shape) {}

  /// for_each_grid will describe `tensor` in `slot`.
  void bind(Rows& slot, const TensorView& tensor);
  void bind(Rows& slot, const std::optional<TensorView>& tensor);

  /// Makes grid axis 0 the second-last dimension alone, for layouts that treat it specially.
  void keep_matrix_rows() { keep_matrix_rows_ = true; }

  /// Fills in `grid` and the bound slots and calls `run`: never for an empty tensor, and more than
  /// once only if more than kRowAxes dimensions are left after merging.
  template <class Run>
  void for_each_grid(RowGrid& grid, Run run) {
    const std::int64_t grids = plan(grid);
    for (std::int64_t index = 0; index < grids; ++index) {
      seek(index);
      run();
    }
  }

 private:
  struct Operand {
    Rows* slot;
    std::byte* data;
    std::int64_t stride_bytes[Dims::kMaxRank];  ///< By leading dimension, innermost first.
  };

  /// Neighbouring dimensions merged into one, which has the strides of the innermost.
  struct Axis {
    int dimension;
    std::int64_t extent;
  };

  bool continues(const Axis& axis, int dimension) const;
  void merge_dimensions();
  std::int64_t plan(RowGrid& grid);
  void seek(std::int64_t index);

  Dims shape_;
  bool keep_matrix_rows_ = false;
  std::array<Operand, 12> operands_;
  std::size_t operand_count_ = 0;
  std::array<Axis, Dims::kMaxRank> axes_;
  int axis_count_ = 0;
};

}  // namespace spotweld
