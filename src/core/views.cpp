// The shape and stride arithmetic of the view functions.
#include "core/views.hpp"

#include <algorithm>
#include <cstddef>
#include <span>

namespace spotweld {
namespace {

Dims padded(const Dims& dims, int rank, std::int64_t filler) {
  Dims result;
  while (result.rank() + dims.rank() < rank) result.push_back(filler);
  for (const std::int64_t value : dims) result.push_back(value);
  return result;
}

Dims without_last(const Dims& dims) { return Dims(std::span(dims.begin(), dims.end() - 1)); }

}  // namespace

TensorView with_rank(const TensorView& tensor, int rank) {
  return {tensor.data, tensor.dtype, tensor.device, padded(tensor.shape, rank, 1),
          padded(tensor.strides, rank, 0)};
}

TensorView as_rows(const TensorView& tensor) {
  TensorView result = tensor;
  result.shape.push_back(1);
  result.strides.push_back(1);
  return result;
}

TensorView expanded(const TensorView& tensor, const Dims& shape) {
  TensorView result = with_rank(tensor, shape.rank());
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (result.shape[axis] == 1) result.strides[axis] = 0;
  }
  result.shape = shape;
  return result;
}

TensorView sliced(const TensorView& tensor, int axis, std::int64_t start, std::int64_t length) {
  TensorView result = tensor;
  result.shape[axis] = length;
  if (tensor.numel() == 0) return result;  // Its data may be null.
  result.data =
      static_cast<std::byte*>(tensor.data) + start * tensor.strides[axis] * size_of(tensor.dtype);
  return result;
}

TensorView moved_last(const TensorView& tensor, int axis) {
  TensorView result = tensor;
  for (int next = axis + 1; next < tensor.rank(); ++next) {
    std::swap(result.shape[next - 1], result.shape[next]);
    std::swap(result.strides[next - 1], result.strides[next]);
  }
  return result;
}

bool rows_adjoin(const TensorView& tensor) {
  return tensor.rank() > 1 && (tensor.shape[-1] == 1 || tensor.shape[-2] == 1 ||
                               tensor.strides[-2] == tensor.shape[-1] * tensor.strides[-1]);
}

TensorView with_joined_rows(const TensorView& tensor) {
  TensorView result{tensor.data, tensor.dtype, tensor.device, without_last(tensor.shape),
                    without_last(tensor.strides)};
  result.shape[-1] *= tensor.shape[-1];
  if (tensor.shape[-1] != 1) result.strides[-1] = tensor.strides[-1];
  return result;
}

TensorView with_split_rows(const TensorView& tensor, std::int64_t width) {
  TensorView result = tensor;
  result.shape[-1] /= width, result.strides[-1] *= width;
  result.shape.push_back(width);
  result.strides.push_back(tensor.strides[-1]);
  return result;
}

}  // namespace spotweld
