// Conservative overlap tests for strided views.
#include "core/overlap.hpp"

#include <cstdint>
#include <cstdlib>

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
  if (!footprint(a).intersects(footprint(b))) return false;
  return a.numel() != 0 && b.numel() != 0 && !interleaved(a, b) && !interleaved(b, a);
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
