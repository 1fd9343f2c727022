// What softmax's entry point hands to its back ends.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"
#include "softmax/softmax_steps.hpp"

namespace spotweld {

struct SoftmaxParams {
  RowGrid grid = {};
  Rows x, mask, out;
  MassScale scale;
  /// The softmax runs along grid axis 0, down each column, and not along the rows.
  bool down_columns = false;

  /// For `down_columns`: the first row of one of the grid's matrices.
  template <class Int>
  SPOTWELD_INLINE RowIndexOf<Int> top_of(Int matrix) const {
    return grid.locate(matrix * static_cast<Int>(grid.extent[0]));
  }
  SPOTWELD_INLINE std::int64_t matrices() const { return grid.extent[1] * grid.extent[2]; }
};

template <simd::Isa>
void softmax_cpu(const SoftmaxParams& p);

void softmax_along_rows(const SoftmaxParams& p, const gpu::Queue& queue);
void softmax_down_columns(const SoftmaxParams& p, const gpu::Queue& queue);

}  // namespace spotweld
