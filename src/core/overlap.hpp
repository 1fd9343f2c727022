// Tests whether strided views share memory. The exact problem is NP-hard, so the answers err toward
// "may overlap". They are exact for views made by slicing, chunking and transposing one buffer.
#pragma once

#include <cstdint>

#include "spotweld/tensor.hpp"

namespace spotweld {

struct ByteRange {
  std::int64_t begin;
  std::int64_t end;

  bool intersects(const ByteRange& other) const { return begin < other.end && other.begin < end; }
};

/// Returns the range of addresses that a view spans. If `period` is not 0, axes whose strides are
/// multiples of it are ignored, so the range covers the view only modulo `period`.
ByteRange footprint(const TensorView& tensor, std::int64_t period = 0);

/// True if the two views map every index to the same address.
bool same_elements(const TensorView& a, const TensorView& b);

bool may_overlap(const TensorView& a, const TensorView& b);

/// True if two different indices of the view may have the same address.
bool may_overlap_itself(const TensorView& tensor);

}  // namespace spotweld
