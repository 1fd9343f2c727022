// How kernels address tensors. A tensor of shape [..., width] is a set of rows, each of which runs
// along the last dimension.
//   Row       is one row of one operand: its address, column stride and dtype.
//   Rows      is all the rows of one operand: the first row, and a byte stride for each grid axis.
//   RowGrid   is the index space that all operands of a call share: up to three axes of rows.
//   RowSpace  builds the RowGrid and each operand's Rows from tensor views, on the host.
//
// A kernel finds row number r of an operand as `rows[grid.locate(r)]`. An operand that broadcasts
// along an axis has a stride of zero there.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/common.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Three axes suffice for [batch, frame, token] with a different operand broadcast along each.
inline constexpr int kRowAxes = 3;

/// A row's coordinates in a RowGrid, innermost axis first.
template <class Int>
struct RowIndexOf {
  Int along[kRowAxes];
};

using RowIndex = RowIndexOf<std::int64_t>;

/// 32-bit coordinates, for use when the grid and all the operands are compact(). A row's address
/// then costs one multiply-add for each axis.
using CompactRowIndex = RowIndexOf<std::uint32_t>;

/// The rows that one launch covers. Row numbers run along axis 0 fastest.
struct RowGrid {
  static constexpr std::int64_t kCompactWidth = 1 << 26;

  std::int64_t extent[kRowAxes];  ///< Innermost axis first. An unused axis has extent 1.
  std::int64_t rows;              ///< The product of the extents.
  std::int64_t width;             ///< The number of columns in a row.

  /// Converts a row number to coordinates. The common case of a single axis needs no division.
  template <class Int>
  SPOTWELD_INLINE RowIndexOf<Int> locate(Int row) const {
    const auto first = static_cast<Int>(extent[0]);
    const auto second = static_cast<Int>(extent[1]);
    if (row < first) return {row, 0, 0};
    const Int outer = row / first;
    if (outer < second) return {row % first, outer, 0};
    return {row % first, outer % second, outer / second};
  }

  /// True if row and column numbers are small enough for 32-bit arithmetic.
  bool compact() const { return rows < (1 << 30) && width < kCompactWidth; }
};

/// One row of an operand. An optional operand that was not given has rows that are not `present`.
struct Row {
  std::byte* data = nullptr;
  std::int64_t step = 1;  ///< The column stride, in elements.
  DType dtype = DType::kFloat32;
  bool present = false;

  template <class T>
  SPOTWELD_INLINE T* as() const {
    return reinterpret_cast<T*>(data);
  }
  SPOTWELD_INLINE explicit operator bool() const { return present; }

  /// Reads one element of an int32 or int64 row.
  SPOTWELD_INLINE std::int64_t index_at(std::int64_t column) const {
    return dtype == DType::kInt64 ? as<std::int64_t>()[column * step]
                                  : as<std::int32_t>()[column * step];
  }

  SPOTWELD_INLINE void set_index(std::int64_t column, std::int64_t index) const {
    if (dtype == DType::kInt64) return void(as<std::int64_t>()[column * step] = index);
    as<std::int32_t>()[column * step] = static_cast<std::int32_t>(index);
  }

  /// True if the row is contiguous and starts at a multiple of `bytes`, or is absent.
  SPOTWELD_INLINE bool aligned_to(unsigned bytes) const {
    return step == 1 && reinterpret_cast<std::uintptr_t>(data) % bytes == 0;
  }
};

/// All the rows of one operand, indexed by their coordinates in the call's RowGrid.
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

  /// True if every row is contiguous and starts at a multiple of `bytes`.
  bool aligned_to(unsigned bytes) const;
  /// True if the strides fit in 32 unsigned bits, as indexing by a CompactRowIndex requires.
  bool compact() const;
  /// True if consecutive row numbers are a constant stride apart throughout `grid`.
  bool evenly_spaced(const RowGrid& grid) const;
  /// True if all the rows along the innermost axis are the same memory.
  SPOTWELD_INLINE bool broadcast() const { return stride_bytes[0] == 0; }
};

/// Returns the Rows of a tensor in which each leading dimension is a grid axis of its own. The
/// tensor may have up to kRowAxes leading dimensions.
Rows unmerged_rows(const TensorView& tensor);

/// The first row of a tensor, or an absent row.
Row first_row(const std::optional<TensorView>& tensor);

/// The address of a one-element float32 tensor, or null.
const float* scalar_address(const std::optional<TensorView>& tensor);

/// Maps the leading dimensions of a call's tensors onto a RowGrid. Adjacent dimensions merge into
/// one axis if every operand has a constant stride across them, so contiguous tensors of any rank
/// need only one axis. Call bind() for each operand, and then for_each_grid().
class RowSpace {
 public:
  /// `shape` is [..., width], and every operand broadcasts to its leading dimensions.
  explicit RowSpace(const Dims& shape) : shape_(shape) {}

  /// Adds an operand. for_each_grid() will write the description of `tensor` to `target`.
  void bind(Rows& target, const TensorView& tensor);
  void bind(Rows& target, const std::optional<TensorView>& tensor);

  /// Keeps the second-last dimension unmerged as grid axis 0. Layouts with scales that span several
  /// rows need this, because they depend on a row's index within its matrix.
  void keep_matrix_rows() { keep_matrix_rows_ = true; }

  /// Fills in `grid` and the bound Rows, and calls `run()`. It makes no call for an empty tensor.
  /// If more than kRowAxes axes remain after merging, it loops over the outer ones and calls
  /// `run()` for each grid.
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
    Rows* target;
    std::byte* data;
    std::int64_t stride_bytes[Dims::kMaxRank];  ///< By leading dimension, innermost first.
  };

  /// One or more adjacent dimensions after merging. `dimension` is the innermost of them, and
  /// supplies the strides.
  struct Axis {
    int dimension;
    std::int64_t extent;
  };

  bool can_merge(const Axis& axis, int dimension) const;
  void merge_dimensions();
  std::int64_t plan(RowGrid& grid);
  void seek(std::int64_t index);

  Dims shape_;
  bool keep_matrix_rows_ = false;
  std::array<Operand, 20> operands_;
  std::size_t operand_count_ = 0;
  std::array<Axis, Dims::kMaxRank> axes_;
  int axis_count_ = 0;
};

}  // namespace spotweld
