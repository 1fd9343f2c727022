// The CPU's range check of an index tensor.
#include "core/indices.hpp"

#include "core/rows.hpp"

namespace spotweld {

void check_indices(const Check& check, Fault::Kind kind, const TensorView& indices,
                   std::int64_t count) {
  if (!indices.device.is_cpu()) return;
  RowGrid grid{};
  Rows rows;
  RowSpace space(indices.shape);
  space.bind(rows, indices);
  space.for_each_grid(grid, [&] {
    for (std::int64_t row = 0; row < grid.rows; ++row) {
      for (std::int64_t column = 0; column < grid.width; ++column) {
        raise_fault(check, Fault::of_index(kind, rows[grid.locate(row)].index_at(column), count));
      }
    }
  });
}

}  // namespace spotweld
