// Other views of a tensor's memory. An axis is counted from the front, and must exist.
#pragma once

#include <cstdint>

#include "spotweld/tensor.hpp"

namespace spotweld {

/// With leading dimensions of size 1 added, if it has fewer than `rank`.
TensorView with_rank(const TensorView& tensor, int rank);

/// With a last dimension of size 1 added, which makes each element a row.
TensorView as_rows(const TensorView& tensor);

/// Broadcast to `shape`, by strides of zero.
TensorView expanded(const TensorView& tensor, const Dims& shape);

/// The `length` indices from `start` along one axis.
TensorView sliced(const TensorView& tensor, int axis, std::int64_t start, std::int64_t length);

/// With one axis moved behind the others.
TensorView moved_last(const TensorView& tensor, int axis);

/// Each row starts where the one before it would go on, so with_joined_rows() applies.
bool rows_adjoin(const TensorView& tensor);

/// With the last two dimensions as one.
TensorView with_joined_rows(const TensorView& tensor);

}  // namespace spotweld
