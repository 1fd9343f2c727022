#include "gpu/indices.hpp"

#include <array>
#include <string>
#include <vector>

#include "core/environment.hpp"
#include "core/rows.hpp"
#include "gpu/queue.hpp"

namespace spotweld {
namespace {

void check_on_host(const Check& check, std::string_view name, const TensorView& indices,
                   std::int64_t limit, Negative negative) {
  const bool padded = negative == Negative::kPadding;
  RowGrid grid{};
  Rows rows;
  RowSpace space(indices.shape);
  space.bind(rows, indices);
  space.for_each_grid(grid, [&] {
    for (std::int64_t row = 0; row < grid.rows; ++row) {
      for (std::int64_t column = 0; column < grid.width; ++column) {
        const std::int64_t index = rows[grid.locate(row)].index_at(column);
        if (index < limit && (index >= 0 || padded)) continue;
        check.fail(name, (padded ? "below " : "at least 0 and below ") + std::to_string(limit),
                   std::to_string(index));
      }
    }
  });
}

bool checks_gpu_indices() {
  constexpr std::array<std::string_view, 2> kChoices = {"0", "1"};
  return environment_choice("SPOTWELD_CHECK_INDICES", kChoices) == 1;
}

}  // namespace

void check_indices(const Check& check, std::string_view name, const TensorView& indices,
                   std::int64_t limit, Stream stream, Negative negative) {
  if (indices.device.is_cpu()) return check_on_host(check, name, indices, limit, negative);
  if (indices.numel() == 0 || !checks_gpu_indices()) return;
  const gpu::Queue queue(indices.device, stream);
  if constexpr (gpu::kBuilt) {
    const ByteRange bytes = footprint(indices);
    const std::int64_t lead = reinterpret_cast<std::intptr_t>(indices.data) - bytes.begin;
    std::vector<std::byte> copy(bytes.end - bytes.begin);
    if (!queue.read_back(copy.data(), static_cast<std::byte*>(indices.data) - lead, copy.size())) {
      return;
    }
    TensorView on_host = indices;
    on_host.data = copy.data() + lead;
    check_on_host(check, name, on_host, limit, negative);
  }
}

}  // namespace spotweld
