// Conservative overlap tests for strided views.
#include "core/overlap.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/views.hpp"

namespace spotweld {
namespace {

std::int64_t stride_bytes(const TensorView& tensor, int axis) {
  return tensor.strides[axis] * size_of(tensor.dtype);
}

/// True if the views alternate in memory without touching, as two column slices of a matrix do.
/// Each stride of `a` is tried as the period of the alternation.
bool interleaved(const TensorView& a, const TensorView& b) {
  for (int axis = 0; axis < a.rank(); ++axis) {
    const std::int64_t period = std::abs(stride_bytes(a, axis));
    if (period == 0) continue;
    const ByteRange first = footprint(a, period);
    const ByteRange second = footprint(b, period);
    const std::int64_t gap = ((second.begin - first.begin) % period + period) % period;
    if (first.end - first.begin <= gap && gap + (second.end - second.begin) <= period) return true;
  }
  return false;
}

bool apart(const TensorView& a, const TensorView& b) {
  return !footprint(a).intersects(footprint(b)) || interleaved(a, b) || interleaved(b, a);
}

/// True if one step along the first axis clears a slice of both views, and they are apart within a
/// slice. The keys and values of a paged cache are so, even if its pages end in padding.
bool apart_in_each_slice(const TensorView& a, const TensorView& b) {
  if (a.rank() == 0 || b.rank() == 0 || stride_bytes(a, 0) != stride_bytes(b, 0)) return false;
  const TensorView slice_a = sliced(a, 0, 0, 1), slice_b = sliced(b, 0, 0, 1);
  const ByteRange first = footprint(slice_a), second = footprint(slice_b);
  const std::int64_t span = std::max(first.end, second.end) - std::min(first.begin, second.begin);
  return span <= std::abs(stride_bytes(a, 0)) && apart(slice_a, slice_b);
}

}  // namespace

ByteRange footprint(const TensorView& tensor, std::int64_t period) {
  const auto address = reinterpret_cast<std::intptr_t>(tensor.data);
  ByteRange range{address, address + size_of(tensor.dtype)};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t stride = stride_bytes(tensor, axis);
    if (period != 0 && stride % period == 0) continue;
    (stride < 0 ? range.begin : range.end) += stride * (tensor.shape[axis] - 1);
  }
  return range;
}

bool same_elements(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool may_overlap(const TensorView& a, const TensorView& b) {
  return a.numel() != 0 && b.numel() != 0 && !apart(a, b) && !apart_in_each_slice(a, b);
}

bool may_overlap_itself(const TensorView& tensor) {
  // No elements overlap if each axis's stride exceeds the total span of the axes with smaller ones.
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] <= 1) continue;
    const std::int64_t stride = std::abs(tensor.strides[axis]);
    std::int64_t finer_span = 0;
    for (int other = 0; other < tensor.rank(); ++other) {
      const std::int64_t other_stride = std::abs(tensor.strides[other]);
      if (other != axis && other_stride <= stride) {
        finer_span += other_stride * (tensor.shape[other] - 1);
      }
    }
    if (stride <= finer_span) return tensor.numel() != 0;
  }
  return false;
}

}  // namespace spotweld
