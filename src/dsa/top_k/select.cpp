// The entry point of select_tokens, which validates and picks a back end. select_params.hpp
// describes the result.
#include "dsa/top_k/select.hpp"

#include <algorithm>
#include <limits>
#include <string>

#include "core/indices.hpp"
#include "dsa/indexer/indexer_params.hpp"
#include "dsa/top_k/select_params.hpp"

namespace spotweld::dsa {

void check_selection(const Check& check, const Selection& selection) {
  constexpr std::int64_t kMaxTopK = 1 << 30;
  const auto [top_k, pool_size, tail] = selection;
  if (pool_size < 1 || pool_size > kMaxPoolSize) {
    check.fail("pool_size", "from 1 to 64", std::to_string(pool_size));
  }
  if (top_k < 1 || top_k > kMaxTopK || top_k % pool_size != 0) {
    check.fail("top_k",
               "a multiple of the pool size, " + std::to_string(pool_size) + ", from 1 to 2^30",
               std::to_string(top_k));
  }
}

void select_tokens(const TensorView& scores, const TensorView& positions,
                   const Selection& selection, const TensorView& out, Stream stream) {
  Check check("select_tokens");
  check.input("scores", scores).dtype({DType::kFloat32}).rank(2, "[T, pools]");
  const std::int64_t tokens = scores.shape[0];
  check.input("positions", positions).dtype({DType::kInt32, DType::kInt64}).shape({tokens});
  check_selection(check, selection);
  check.output("out", out).dtype({DType::kInt32}).shape({tokens, selection.width()});
  constexpr std::int64_t kMaxPositions = std::numeric_limits<std::int32_t>::max();
  const std::int64_t pools = std::min(scores.shape[1], kMaxPositions);
  const std::int64_t limit = std::min((pools + 1) * selection.pool_size - 1, kMaxPositions);
  check_indices(check, Fault::kPosition, positions, limit);

  SelectParams p{.scores = matrix_of(scores),
                 .out = matrix_of(out),
                 .positions = first_row(positions),
                 .tokens = tokens,
                 .columns = static_cast<std::uint32_t>(limit / selection.pool_size),
                 .limit = limit,
                 .pool_size = FastDivmod(selection.pool_size),
                 .k = static_cast<std::uint32_t>(selection.top_k / selection.pool_size),
                 .width = static_cast<std::uint32_t>(selection.width()),
                 .tail = selection.tail};
  if (tokens == 0) return;
  if (out.device.is_cpu()) {
    return simd::dispatch([&]<simd::Isa kIsa> { select_tokens_cpu<kIsa>(p); });
  }
  const gpu::Queue queue(out.device, stream);
  if constexpr (gpu::kBuilt) {
    p.faults = {check, queue.fault_record()};
    select_tokens_cuda(p, queue);
  }
}

}  // namespace spotweld::dsa
