// Functions that return a different view of a tensor's memory, without copying. An `axis` counts
// from 0 at the outermost dimension. It is not validated.
#pragma once

#include <cstdint>

#include "spotweld/tensor.hpp"

namespace spotweld {

/// Adds leading dimensions of size 1 until the tensor has at least `rank` dimensions.
TensorView with_rank(const TensorView& tensor, int rank);

/// Appends a dimension of size 1, which makes each element a row.
TensorView as_rows(const TensorView& tensor);

/// Broadcasts the tensor to `shape`, using strides of zero.
TensorView expanded(const TensorView& tensor, const Dims& shape);

/// Keeps `length` indices along one axis, beginning at `start`.
TensorView sliced(const TensorView& tensor, int axis, std::int64_t start, std::int64_t length);

/// Makes `axis` the last dimension, and keeps the others in order.
TensorView moved_last(const TensorView& tensor, int axis);

/// True if the last two dimensions can be flattened into one without a copy.
bool rows_adjoin(const TensorView& tensor);

/// Flattens the last two dimensions into one. rows_adjoin() must be true.
TensorView with_joined_rows(const TensorView& tensor);

/// Splits the last dimension into rows of `width`, which must divide it.
TensorView with_split_rows(const TensorView& tensor, std::int64_t width);

}  // namespace spotweld
