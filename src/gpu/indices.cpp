#include "gpu/indices.hpp"

#include <array>
#include <string>

#include "core/environment.hpp"
#include "core/rows.hpp"
#include "gpu/queue.hpp"

namespace spotweld {
namespace {

template <class Visit>
void visit_on_host(const TensorView& indices, Visit visit) {
  RowGrid grid{};
  Rows rows;
  RowSpace space(indices.shape);
  space.bind(rows, indices);
  space.for_each_grid(grid, [&] {
    for (std::int64_t row = 0; row < grid.rows; ++row) {
      for (std::int64_t column = 0; column < grid.width; ++column) {
        visit(rows[grid.locate(row)].index_at(column));
      }
    }
  });
}

bool checks_gpu_indices() {
  constexpr std::array<std::string_view, 2> kChoices = {"0", "1"};
  return environment_choice("SPOTWELD_CHECK_INDICES", kChoices) == 1;
}

/// Calls `visit(index)` for each element in order, if the tensor is one that gets checked.
template <class Visit>
void visit_if_checked(const TensorView& indices, Stream stream, Visit visit) {
  if (const HostIndices on_host(indices, stream); on_host.view) visit_on_host(*on_host.view, visit);
}

}  // namespace

HostIndices::HostIndices(const std::optional<TensorView>& indices, Stream stream) {
  if (!indices || indices->device.is_cpu() || indices->numel() == 0) {
    view = indices;
    return;
  }
  if (!checks_gpu_indices()) return;
  const gpu::Queue queue(indices->device, stream);
  if constexpr (gpu::kBuilt) {
    const ByteRange bytes = footprint(*indices);
    const std::int64_t lead = reinterpret_cast<std::intptr_t>(indices->data) - bytes.begin;
    copy_.resize(bytes.end - bytes.begin);
    if (queue.read_back(copy_.data(), static_cast<std::byte*>(indices->data) - lead,
                        copy_.size())) {
      view = indices;
      view->data = copy_.data() + lead;
    }
  }
}

void check_indices(const Check& check, std::string_view name, const TensorView& indices,
                   std::int64_t limit, Stream stream, Negative negative) {
  const bool padded = negative == Negative::kPadding;
  const int least = negative == Negative::kMinusOne ? -1 : 0;
  visit_if_checked(indices, stream, [&](std::int64_t index) {
    if (index < limit && (index >= least || padded)) return;
    const std::string floor = padded ? "" : "at least " + std::to_string(least) + " and ";
    check.fail(name, floor + "below " + std::to_string(limit), std::to_string(index));
  });
}

void check_offsets(const Check& check, std::string_view name, const TensorView& offsets,
                   std::int64_t rows, Stream stream) {
  std::int64_t previous = 0;
  visit_if_checked(offsets, stream, [&](std::int64_t offset) {
    if (offset < 0 || offset > rows) {
      check.fail(name, "from 0 to " + std::to_string(rows), std::to_string(offset));
    }
    if (offset < previous) {
      check.fail(name, "in order", std::to_string(offset) + " after " + std::to_string(previous));
    }
    previous = offset;
  });
}

}  // namespace spotweld
