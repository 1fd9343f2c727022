// The entry point of head_linear, a matmul with its own weight for each head. It runs on the
// skinny, SM80 or SIMT kernel of linear, with the heads as an axis of the grid.
#include "dsa/layer/head_linear.hpp"

#include <string>

#include "gemm/linear.hpp"
#include "kv_cache/page_table.hpp"

namespace spotweld::dsa {

LinearBatch batch_of_heads(const TensorView& x, const TensorView& weight, const TensorView& out) {
  const Rows x_rows = unmerged_rows(x), weight_rows = unmerged_rows(weight);
  const Rows out_rows = unmerged_rows(out);
  LinearBatch batch{.count = static_cast<int>(x.shape[1]),
                    .x_bytes = x_rows.stride_bytes[0],
                    .weight_bytes = weight_rows.stride_bytes[1],
                    .out_bytes = out_rows.stride_bytes[0]};
  batch.first.shape = {x.shape[0], weight.shape[1], x.shape[2]};
  batch.first.x = {x_rows.first, x_rows.stride_bytes[1]};
  batch.first.weight = {weight_rows.first, weight_rows.stride_bytes[0]};
  batch.first.epilogue.out = {out_rows.first, out_rows.stride_bytes[1]};
  return batch;
}

void head_linear(const TensorView& x, const TensorView& weight, const TensorView& out,
                 Stream stream) {
  Check check("head_linear");
  const Argument input = check.input("x", x).floating();
  input.rank(3, "[T, heads, K]");
  const std::int64_t tokens = x.shape[0], heads = x.shape[1], k = x.shape[2];
  if (heads > LinearBatch::kMaxCount) input.fail("heads", "at most 65535", std::to_string(heads));
  const Argument weights = check.input("weight", weight).dtype({x.dtype});
  weights.rank(3, "[heads, N, K]");
  const std::int64_t n = weight.shape[1];
  weights.shape({heads, n, k});
  check.output("out", out).dtype({x.dtype, DType::kFloat32}).shape({tokens, heads, n});
  if (out.numel() == 0) return;
  linear(batch_of_heads(x, weight, out), x.device, stream);
}

}  // namespace spotweld::dsa
