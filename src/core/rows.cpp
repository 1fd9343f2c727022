// Turns tensor views into Rows, and merges their leading dimensions into a RowGrid.
#include "core/rows.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>

namespace spotweld {
namespace {

Row row_of(const TensorView& tensor) {
  const std::int64_t step = tensor.shape[-1] == 1 ? 1 : tensor.strides[-1];
  return {static_cast<std::byte*>(tensor.data), step, tensor.dtype, true};
}

/// Returns the stride of a leading dimension, where dimension 0 is the innermost of them. The
/// stride is zero if the tensor broadcasts along that dimension.
std::int64_t row_stride_bytes(const TensorView& tensor, int dimension) {
  const int axis = tensor.rank() - 2 - dimension;
  return axis < 0 || tensor.shape[axis] == 1 ? 0 : tensor.strides[axis] * size_of(tensor.dtype);
}

/// ORs the strides together, so that one test covers the alignment or the size of them all.
std::uint64_t all_bits(std::span<const std::int64_t> strides) {
  return std::accumulate(strides.begin(), strides.end(), std::uint64_t{0}, std::bit_or<>());
}

}  // namespace

bool Rows::aligned_to(unsigned bytes) const {
  return first.aligned_to(bytes) && all_bits(stride_bytes) % bytes == 0;
}

bool Rows::compact() const { return all_bits(stride_bytes) >> 32 == 0; }

bool Rows::evenly_spaced(const RowGrid& grid) const {
  for (int axis = 1; axis < kRowAxes && grid.extent[axis] > 1; ++axis) {
    if (stride_bytes[axis] != stride_bytes[axis - 1] * grid.extent[axis - 1]) return false;
  }
  return true;
}

Rows unmerged_rows(const TensorView& tensor) {
  Rows rows{row_of(tensor)};
  for (int axis = 0; axis < kRowAxes; ++axis)
    rows.stride_bytes[axis] = row_stride_bytes(tensor, axis);
  return rows;
}

Row first_row(const std::optional<TensorView>& tensor) { return tensor ? row_of(*tensor) : Row{}; }

const float* scalar_address(const std::optional<TensorView>& tensor) {
  return tensor ? static_cast<const float*>(tensor->data) : nullptr;
}

void RowSpace::bind(Rows& target, const TensorView& tensor) {
  target.first = row_of(tensor);
  Operand& operand = operands_.at(operand_count_++);
  operand.target = &target;
  operand.data = target.first.data;
  for (int dimension = 0; dimension < shape_.rank() - 1; ++dimension) {
    operand.stride_bytes[dimension] = row_stride_bytes(tensor, dimension);
  }
}

void RowSpace::bind(Rows& target, const std::optional<TensorView>& tensor) {
  if (tensor) bind(target, *tensor);
}

/// True if, in every operand, one step along `dimension` equals a whole pass along `axis`.
bool RowSpace::can_merge(const Axis& axis, int dimension) const {
  if (keep_matrix_rows_ && axis.dimension == 0) return false;
  return std::all_of(operands_.begin(), operands_.begin() + operand_count_, [&](const Operand& o) {
    return o.stride_bytes[dimension] == o.stride_bytes[axis.dimension] * axis.extent;
  });
}

void RowSpace::merge_dimensions() {
  axis_count_ = 0;
  for (int dimension = 0; dimension < shape_.rank() - 1; ++dimension) {
    const std::int64_t extent = shape_[-2 - dimension];
    if (extent == 1 && !(keep_matrix_rows_ && dimension == 0)) continue;
    if (axis_count_ > 0 && can_merge(axes_[axis_count_ - 1], dimension)) {
      axes_[axis_count_ - 1].extent *= extent;
    } else {
      axes_[axis_count_++] = {dimension, extent};
    }
  }
}

/// Fills in `grid` and the operands' strides, and returns how many grids cover the tensors.
std::int64_t RowSpace::plan(RowGrid& grid) {
  if (std::count(shape_.begin(), shape_.end(), 0) > 0) return 0;
  merge_dimensions();
  grid = {.extent = {1, 1, 1}, .rows = 1, .width = shape_[-1]};
  for (int axis = 0; axis < std::min(axis_count_, kRowAxes); ++axis) {
    grid.extent[axis] = axes_[axis].extent;
    grid.rows *= axes_[axis].extent;
    for (const Operand& operand : std::span(operands_.data(), operand_count_)) {
      operand.target->stride_bytes[axis] = operand.stride_bytes[axes_[axis].dimension];
    }
  }
  std::int64_t grids = 1;
  for (int axis = kRowAxes; axis < axis_count_; ++axis) grids *= axes_[axis].extent;
  return grids;
}

/// Points each operand's Rows at the first row of grid number `index`.
void RowSpace::seek(std::int64_t index) {
  for (const Operand& operand : std::span(operands_.data(), operand_count_)) {
    std::byte* data = operand.data;
    std::int64_t rest = index;
    for (int axis = kRowAxes; axis < axis_count_; ++axis) {
      data += rest % axes_[axis].extent * operand.stride_bytes[axes_[axis].dimension];
      rest /= axes_[axis].extent;
    }
    operand.target->first.data = data;
  }
}

}  // namespace spotweld
