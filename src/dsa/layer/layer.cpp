// The DSA block: twelve launches for each chunk of tokens, or eleven if the keys are not split.
//
// With few tokens the time goes by reading the weights, so memory is kept busy while the small
// kernels between the matmuls run. Where the next matmul does not need their results, it runs
// beside them. Where it does, they look ahead at a weight.
#include <algorithm>
#include <cmath>
#include <string>

#include "attention/sparse_mla/sparse_mla.hpp"
#include "core/views.hpp"
#include "dsa/indexer/indexer.hpp"
#include "dsa/layer/head_linear.hpp"
#include "dsa/layer/layer_sizes.hpp"
#include "dsa/layer/prepare_params.hpp"
#include "dsa/top_k/select.hpp"
#include "gemm/linear.hpp"

namespace spotweld::dsa {
namespace {

constexpr std::string_view kOperator = "dsa.Layer";

/// What an H100 reads during the query norm, and the most that its L2 keeps through the attention.
constexpr std::int64_t kNormLookaheadBytes = 6 << 20, kAttentionLookaheadBytes = 25 << 20;

/// Deals out the columns of a matrix from left to right.
class Columns {
 public:
  explicit Columns(const TensorView& matrix) : matrix_(matrix) {}

  TensorView take(std::int64_t width) {
    taken_ += width;
    return sliced(matrix_, 1, taken_ - width, width);
  }

  /// As [rows, heads, width].
  TensorView take(std::int64_t heads, std::int64_t width) {
    const TensorView flat = take(heads * width);
    return {flat.data,
            flat.dtype,
            flat.device,
            {flat.shape[0], heads, width},
            {flat.strides[0], width, 1}};
  }

 private:
  const TensorView& matrix_;
  std::int64_t taken_ = 0;
};

float inverse_sqrt(std::int64_t size) { return static_cast<float>(1 / std::sqrt(size)); }

/// The tokens from `first` on. Without seq_ids, the table's rows go with them.
Tokens part_of(const Tokens& tokens, std::int64_t first, std::int64_t count) {
  Tokens part = tokens;
  part.positions = sliced(tokens.positions, 0, first, count);
  TensorView& by_token = part.seq_ids ? *part.seq_ids : part.block_table;
  by_token = sliced(by_token, 0, first, count);
  return part;
}

/// One chunk of a call that has been checked.
struct Chunk {
  const LayerWeights& weights;
  const LayerSizes& sizes;
  const LayerCache& cache;
  Tokens tokens;
  Workspace work;
  Stream stream;

  void run(const TensorView& x, const TensorView& out) const {
    linear(x, weights.in_proj, {}, work.projected, stream);
    Columns projected(work.projected);
    prepare(projected.take(sizes.rank));
    const TensorView kv = projected.take(sizes.latent), key = projected.take(sizes.index_width);
    index_write(key, projected.take(sizes.index_width), weights.key, cache.index, tokens, stream);
    latent_write({kv}, weights.kv_norm, cache.latents, work.slots, weights.eps, stream);

    project(work.q_latent, weights.q_proj, work.queries, {.overlaps_predecessor = true});
    Columns queries(work.queries);
    const TensorView q = queries.take(sizes.heads, sizes.query_width);
    select(queries.take(sizes.index_heads, sizes.index_width), projected.take(sizes.index_heads));

    LinearStack absorb = stack_of_heads(q, weights.key_up, work.absorbed);
    absorb.overlaps_predecessor = work.scores.numel() > 0;  // Or index_scores had no launch.
    linear(absorb, x.device, stream);
    sparse_attention(work.absorbed, cache.latents, work.indices, tokens,
                     inverse_sqrt(sizes.query_width), work.absorbed, work.partials,
                     ahead(weights.out_proj, kAttentionLookaheadBytes), stream);
    head_linear(work.absorbed, weights.value_up, work.values, stream);
    project(with_joined_rows(work.values), weights.out_proj, out, {.spares_l2 = true});
  }

  bool is_step() const { return work.slots.shape[0] <= kMaxSkinnyRows; }

  gpu::WeightPrefetch ahead(const TensorView& weight, std::int64_t bytes) const {
    return is_step() ? gpu::WeightPrefetch::of(weight, bytes) : gpu::WeightPrefetch();
  }

  /// As `linear`, and in a step with the `options` of a stack.
  void project(const TensorView& x, const TensorView& weight, const TensorView& out,
               LinearStack options) const {
    if (!is_step()) return linear(x, weight, {}, out, stream);
    options.first = {{x.shape[0], out.shape[1], x.shape[1]}, matrix_of(x), matrix_of(weight), {}};
    options.first.epilogue.out = matrix_of(out);
    if (out.numel() > 0) linear(options, x.device, stream);
  }

  void prepare(const TensorView& q_latent) const {
    const Dims& shape = cache.latents.entries.shape;
    const PrepareParams p{.tokens = paging_of(tokens, shape[0], shape[1]),
                          .x = matrix_of(q_latent),
                          .out = matrix_of(work.q_latent),
                          .weight = first_row(weights.q_norm),
                          .slots = static_cast<std::int64_t*>(work.slots.data),
                          .width = sizes.rank,
                          .page_size = FastDivmod(shape[1]),
                          .eps = weights.eps,
                          .ahead = ahead(weights.q_proj, kNormLookaheadBytes)};
    const Device device = q_latent.device;
    if (device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { prepare_cpu<kIsa>(p); });
    const gpu::Queue queue(device, stream);
    if constexpr (gpu::kBuilt) prepare_cuda(p, queue);
  }

  void select(const TensorView& q, const TensorView& head_weights) const {
    const Selection& selection = sizes.selection;
    const auto kept = static_cast<std::uint32_t>(selection.top_k / selection.pool_size);
    const bool fills = work.scores.shape[1] <= kShortRowPools;
    index_scores(q, head_weights, cache.index.pools, selection.pool_size, tokens,
                 inverse_sqrt(sizes.index_heads * sizes.index_width), work.scores,
                 {.fills = fills, .unread = kept}, stream);
    select_tokens(work.scores, tokens.positions, selection, work.indices, stream);
  }
};

}  // namespace

Layer::Layer(const LayerWeights& weights) : weights_(weights) {
  Check check(kOperator);
  LayerSizes::of(check, weights_);
}

std::int64_t Layer::scratch_bytes(std::int64_t tokens, std::int64_t positions) const {
  Check check(kOperator);
  if (tokens < 0) check.fail("tokens", "at least 0", std::to_string(tokens));
  if (positions < 0 || positions >> 31 != 0) {
    check.fail("positions", "from 0 to 2^31 - 1", std::to_string(positions));
  }
  return LayerSizes::of(check, weights_).scratch_bytes(weights_.in_proj.device, tokens, positions);
}

void Layer::operator()(const TensorView& x, const LayerCache& cache, const Tokens& tokens,
                       const TensorView& out, const TensorView& scratch, Stream stream) const {
  Check check(kOperator);
  const LayerSizes sizes = LayerSizes::of(check, weights_);
  const Argument input = check.input("x", x, Check::Access::kReadOrReplace).dtype({sizes.dtype});
  require_rank(input, x, 2, "[T, " + std::to_string(sizes.hidden) + "]");
  const std::int64_t count = x.shape[0];
  input.shape({count, sizes.hidden});
  check_tokens(check, tokens, count);
  check_attended_cache(check, cache.latents, sizes.latent, Check::Access::kWrite);
  const std::int64_t pages = cache.latents.entries.shape[0];
  const std::int64_t page_size = cache.latents.entries.shape[1];
  check_index_cache(check, cache.index, weights_.key);
  Argument(kOperator, "keys", &cache.index.keys)
      .dtype({sizes.dtype})
      .shape({pages, page_size, 2 * sizes.index_width});
  check.output("out", out).dtype({sizes.dtype, DType::kFloat32}).shape(x.shape);
  const std::int64_t positions = page_tokens(check, tokens, pages, page_size).capacity;
  check_scratch(check, scratch, sizes.scratch_bytes(x.device, count, positions));

  const std::int64_t most = sizes.chunk_tokens(positions);
  for (std::int64_t first = 0; first < count; first += most) {
    const std::int64_t size = std::min(most, count - first);
    Scratch memory(x.device, scratch.data);
    const Chunk chunk{weights_,
                      sizes,
                      cache,
                      part_of(tokens, first, size),
                      sizes.lay_out(memory, size, positions),
                      stream};
    chunk.run(sliced(x, 0, first, size), sliced(out, 0, first, size));
  }
}

}  // namespace spotweld::dsa
