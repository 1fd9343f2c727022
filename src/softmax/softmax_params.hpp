// The parameters and back ends of softmax.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"
#include "softmax/softmax_math.hpp"

namespace spotweld {

struct SoftmaxParams {
  RowGrid grid = {};
  Rows x, mask, out;
  FixedPointScale scale;
  /// Each softmax runs down a column, along grid axis 0, instead of along a row.
  bool down_columns = false;

  /// With `down_columns`, the grid is a batch of matrices. This is the first row of one of them.
  template <class Int>
  SPOTWELD_INLINE RowIndexOf<Int> first_row_of(Int matrix) const {
    return grid.locate(matrix * static_cast<Int>(grid.extent[0]));
  }
  SPOTWELD_INLINE std::int64_t matrices() const { return grid.extent[1] * grid.extent[2]; }
};

template <simd::Isa>
void softmax_cpu(const SoftmaxParams& p);

void softmax_along_rows(const SoftmaxParams& p, const gpu::Queue& queue);
void softmax_down_columns(const SoftmaxParams& p, const gpu::Queue& queue);

}  // namespace spotweld
