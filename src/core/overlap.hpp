// Whether strided views share memory. The exact question is NP-hard, so the answers err toward
// "may overlap"; they are exact for what slicing, chunking and transposing one buffer give.
#pragma once

#include <cstdint>

#include "spotweld/tensor.hpp"

namespace spotweld {

struct ByteRange {
  std::int64_t begin;
  std::int64_t end;

  bool meets(const ByteRange& other) const { return begin < other.end && other.begin < end; }
};

/// The bytes that the view spans. Given a period, axes that step by whole periods are left out:
/// modulo the period, the result still covers the view.
ByteRange footprint(const TensorView& tensor, std::int64_t period = 0);

/// Both views put the same index at the same address.
bool same_elements(const TensorView& a, const TensorView& b);

bool may_overlap(const TensorView& a, const TensorView& b);

/// Two indices of the view may share an address.
bool may_overlap_itself(const TensorView& tensor);

}  // namespace spotweld
