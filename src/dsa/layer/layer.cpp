// The DSA layer. On a GPU, one step of it is these twelve launches:
//
//        Launch            Computes                                     In a decode step
//    1   linear            in_proj: five projections of x, in FP32
//    2   prepare           the query latent's RMSNorm, and the slots    prefetches q_proj
//    3   index_write       the index keys, and any completed pools
//    4   latent_write      the KV latent's RMSNorm, into the FP8 cache
//    5   linear            q_proj: attention and indexer queries        runs beside 3 and 4
//    6   index_scores      a score for each pool
//    7   select_tokens     the top-k positions
//    8   head_linear       key_up, absorbed into the queries            runs beside 6 and 7
//    9   sparse_attention  sparse MLA over those positions              prefetches out_proj
//   10   merge_splits      the split-KV merge, if there are splits
//   11   head_linear       value_up
//   12   linear            out_proj
//
// A decode step (up to 16 tokens) is bound by reading the weights, so the aim is to keep memory
// busy while the small kernels between the matmuls run. On Hopper there are two ways, both built on
// programmatic dependent launch (PDL):
//
// - Overlap. Matmuls 5 and 8 need nothing from the two kernels before them, so they skip their PDL
//   wait. That is safe because kernels 3 and 6 launch their dependents only after their own wait,
//   by which time the matmul's input is complete. The matmul's last CTA waits just before it exits,
//   so later kernels still see everything in stream order.
// - Prefetch. Matmuls 5 and 12 must wait for kernels 2 and 9. Those kernels get extra CTAs
//   that prefetch the start of the matmul's weight into L2 (see gpu/weight_prefetch.cuh).
//
// DSA (DeepSeek sparse attention) is multi-head latent attention (MLA) in which an indexer picks
// the top-k earlier tokens for each token to attend to. It scores them in pools, which are groups
// of consecutive tokens. spotweld/dsa_block.hpp has the formulas. A long call runs in chunks of
// tokens, each with all the launches above, which bounds its scratch.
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

/// How long the query norm leaves memory idle, in SM cycles. The norm is bound by latency, so this
/// does not depend on the GPU's bandwidth.
constexpr int kNormCycles = 4432;

/// Slices consecutive ranges of columns off a matrix, from left to right.
class ColumnSlicer {
 public:
  explicit ColumnSlicer(const TensorView& matrix) : matrix_(matrix) {}

  TensorView take(std::int64_t width) {
    taken_ += width;
    return sliced(matrix_, 1, taken_ - width, width);
  }

  /// Takes `heads * width` columns, viewed as [rows, heads, width].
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

/// Returns `count` tokens from `first` on. Without seq_ids, token t uses row t of the page table,
/// so the table is sliced too.
Tokens slice_tokens(const Tokens& tokens, std::int64_t first, std::int64_t count) {
  Tokens slice = tokens;
  slice.positions = sliced(tokens.positions, 0, first, count);
  TensorView& per_token = slice.seq_ids ? *slice.seq_ids : slice.block_table;
  per_token = sliced(per_token, 0, first, count);
  return slice;
}

/// The launches for one chunk of a validated call.
struct Chunk {
  const LayerWeights& weights;
  const LayerSizes& sizes;
  const LayerCache& cache;
  Tokens tokens;
  Workspace work;
  Stream stream;

  void run(const TensorView& x, const TensorView& out) const {
    linear(x, weights.in_proj, {}, work.projected, stream);
    ColumnSlicer projected(work.projected);
    prepare(projected.take(sizes.q_rank));
    const TensorView kv = projected.take(sizes.latent_dim);
    const TensorView key = projected.take(sizes.index_head_dim);
    index_write(key, projected.take(sizes.index_head_dim), weights.key, cache.index, tokens,
                stream);
    latent_write({kv}, weights.kv_norm, cache.latents, work.slots, weights.eps, stream);

    project(work.q_latent, weights.q_proj, work.queries, {.overlaps_predecessor = true});
    ColumnSlicer queries(work.queries);
    const TensorView q = queries.take(sizes.heads, sizes.q_head_dim);
    select(queries.take(sizes.index_heads, sizes.index_head_dim),
           projected.take(sizes.index_heads));

    LinearBatch absorb = batch_of_heads(q, weights.key_up, work.absorbed);
    // With no scores, index_scores launched nothing, and the matmul must do its own PDL wait.
    absorb.overlaps_predecessor = work.scores.numel() > 0;
    linear(absorb, x.device, stream);
    sparse_attention(work.absorbed, cache.latents, work.indices, tokens,
                     inverse_sqrt(sizes.q_head_dim), work.absorbed, work.partials,
                     prefetch_of(weights.out_proj, gpu::WeightPrefetch::kUnlimitedCycles), stream);
    head_linear(work.absorbed, weights.value_up, work.values, stream);
    project(with_joined_rows(work.values), weights.out_proj, out, {.limits_prefetch = true});
  }

  bool is_decode() const { return work.slots.shape[0] <= kMaxSkinnyRows; }

  gpu::WeightPrefetch prefetch_of(const TensorView& weight, int cycles) const {
    if constexpr (gpu::kBuilt) {
      if (is_decode() && !weight.device.is_cpu()) {
        return gpu::WeightPrefetch::of(weight, cycles, gpu::Queue(weight.device, stream).memory());
      }
    }
    return {};
  }

  /// Runs a linear layer. A decode step also applies the overlap and L2 flags in `options`.
  void project(const TensorView& x, const TensorView& weight, const TensorView& out,
               LinearBatch options) const {
    if (!is_decode()) return linear(x, weight, {}, out, stream);
    options.first = {{x.shape[0], out.shape[1], x.shape[1]}, matrix_of(x), matrix_of(weight), {}};
    options.first.epilogue.out = matrix_of(out);
    if (out.numel() > 0) linear(options, x.device, stream);
  }

  void prepare(const TensorView& q_latent) const {
    const Dims& shape = cache.latents.entries.shape;
    const PrepareParams p{.page_table = page_table_of(tokens, shape[0], shape[1]),
                          .x = matrix_of(q_latent),
                          .out = matrix_of(work.q_latent),
                          .weight = first_row(weights.q_norm),
                          .slots = static_cast<std::int64_t*>(work.slots.data),
                          .width = sizes.q_rank,
                          .page_size = FastDivmod(shape[1]),
                          .eps = weights.eps,
                          .weight_prefetch = prefetch_of(weights.q_proj, kNormCycles)};
    const Device device = q_latent.device;
    if (device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { prepare_cpu<kIsa>(p); });
    const gpu::Queue queue(device, stream);
    if constexpr (gpu::kBuilt) prepare_cuda(p, queue);
  }

  /// Scores the pools and selects the top-k. A token that sees no more pools than it may select
  /// takes them all, so their scores are skipped.
  void select(const TensorView& q, const TensorView& head_weights) const {
    const Selection& selection = sizes.selection;
    const auto top_k_pools = static_cast<std::uint32_t>(selection.top_k / selection.pool_size);
    const bool fills_rest = work.scores.shape[1] <= kShortRowPools;
    index_scores(q, head_weights, cache.index.pools, selection.pool_size, tokens,
                 inverse_sqrt(sizes.index_heads * sizes.index_head_dim), work.scores,
                 {.fills_rest = fills_rest, .skip_up_to = top_k_pools}, stream);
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
  input.rank(2, "[T, " + std::to_string(sizes.hidden) + "]");
  const std::int64_t count = x.shape[0];
  input.shape({count, sizes.hidden});
  check_tokens(check, tokens, count);
  check_attended_cache(check, cache.latents, sizes.latent_dim, Check::Access::kWrite);
  const std::int64_t pages = cache.latents.entries.shape[0];
  const std::int64_t page_size = cache.latents.entries.shape[1];
  check_index_cache(check, cache.index, weights_.key);
  Argument(kOperator, "keys", &cache.index.keys)
      .dtype({sizes.dtype})
      .shape({pages, page_size, 2 * sizes.index_head_dim});
  check.output("out", out).dtype({sizes.dtype, DType::kFloat32}).shape(x.shape);
  const std::int64_t positions = check_page_table(check, tokens, pages, page_size).capacity;
  check_scratch(check, scratch, sizes.scratch_bytes(x.device, count, positions));

  const std::int64_t chunk_tokens = sizes.chunk_tokens(positions);
  for (std::int64_t first = 0; first < count; first += chunk_tokens) {
    const std::int64_t size = std::min(chunk_tokens, count - first);
    Scratch allocator(x.device, scratch.data);
    const Chunk chunk{weights_,
                      sizes,
                      cache,
                      slice_tokens(tokens, first, size),
                      sizes.lay_out_workspace(allocator, size, positions),
                      stream};
    chunk.run(sliced(x, 0, first, size), sliced(out, 0, first, size));
  }
}

}  // namespace spotweld::dsa
