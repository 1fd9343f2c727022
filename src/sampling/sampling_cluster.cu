// The sampler on the GPU. One kernel goes from raw logits to token ids, with no sort and no scratch
// memory, and the draw is exact for any k and any size of nucleus.
//
// The filters apply in this order. Each keeps the tokens at or above some threshold, so equal
// logits are kept or dropped together.
//
//   temperature   Divides the logits. Below 1e-5, the first of the largest logits is taken.
//   top-k         Keeps a token if fewer than k are larger.
//   top-p         Keeps a token if the larger ones hold less than p of the mass that top-k kept.
//   min-p         Keeps a token that is at least min_p times as likely as the likeliest.
//
// A token's mass is exp((logit - row_max) / temperature), computed in FP32 and rounded to fixed
// point: to a multiple of 2^-46 for a vocabulary of 151936, and of 2^-39 for one of 2^24. The kept
// masses are laid end to end in column order, and a Philox number selects a point among them.
//
// One cluster of up to 16 CTAs takes a row. The kernel runs these steps:
//
//   1. Top-k, for k up to 128. The row streams through registers once (striped_row.cuh), and the
//      maxima of 256 groups of columns give a bound that at least k tokens reach. If no more than
//      256 do, they go to CTA 0 to be ranked, and the other CTAs exit (small_top_k.cuh).
//   2. Any other row is copied to smem, so that memory is read once (logits_slice.cuh), and a radix
//      select over the cluster finds top-k's threshold. Every pass reads through L2 instead if the
//      row is over 1.4 MB, or 88 KB without clusters, or if the launch expected step 1 to suffice.
//   3. draw() sums the masses and picks a token, on one warp for a ranked list and on the whole
//      cluster for a row (token_sets.cuh).
//   4. Top-p's threshold is never computed. A pick is accepted if the mass above it is below p.
//      Otherwise step 3 is repeated on the larger tokens. About ln(1 / p) picks are rejected.
//
// Integer sums do not depend on their order, so every path and cluster size gives the same token.
// The CPU rounds the exponential differently, and on rare rows it draws another token.
//
// Small batches are bound by the latency of the cluster's exchanges, and a cluster reads at the
// rate of one GPC. On large batches, top-k takes 1.1 to 1.5 times as long as a copy of the logits.
// Top-p with no top-k takes 1.6 to 3 times as long as the copy, because it exponentiates every
// logit and makes another pass for each pick.
#include <algorithm>
#include <cstdint>

#include "sampling/logits_slice.cuh"
#include "sampling/sampling_params.hpp"
#include "sampling/small_top_k.cuh"
#include "sampling/striped_row.cuh"
#include "sampling/token_sets.cuh"

namespace spotweld {
namespace {

using namespace gpu;

struct KernelParams {
  int chunk_packs;
  int prefetch_packs;      ///< How much of its row a cluster prefetches before pdl_wait().
  bool has_filter_tensor;  ///< If so, the previous kernel may still be writing it.
  SamplingParams sampling;
};

/// What a CTA knows about its request. It lives in smem, to leave the registers to the row.
struct SharedRequest {
  static constexpr unsigned kEarlyPicks = 4;

  OptionValue options[Option::kCount];
  RowOptions resolved;
  SampleOutputs outputs;
  std::byte* key_addresses[Option::kCount - Option::kSeed];
  RandomStream stream;
  std::uint64_t first_bits[kEarlyPicks];

  /// One warp calls read_key() and then start_stream(), at times when the CTA is waiting anyway.
  __device__ __forceinline__ void read_key(const SamplingParams& p) {
    if (const int name = Option::kSeed + lane_id(); name < Option::kCount) {
      Row row = p.options[name].rows.first;
      row.data = key_addresses[lane_id()];
      options[name] = p.options[name].read(row);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void start_stream(const SamplingParams& p) {
    const RandomStream random = p.stream({.number = blockIdx.x}, options);
    if (lane_id() == 0) stream = random;
    if (lane_id() < kEarlyPicks) first_bits[lane_id()] = random.bits(lane_id());
  }

  __device__ __forceinline__ std::uint64_t random_bits(std::uint32_t pick) const {
    return pick < kEarlyPicks ? first_bits[pick] : later_bits(stream, pick);
  }

  /// Not inlined, because Philox's round keys would then occupy 20 registers throughout the draw.
  __device__ __noinline__ static std::uint64_t later_bits(RandomStream stream, std::uint32_t pick) {
    return stream.bits(pick);
  }
};

template <class Slice>
__global__ __maxnreg__(64) void sampling_kernel(const __grid_constant__ KernelParams params) {
  const SamplingParams& p = params.sampling;
  __shared__ SharedRequest shared;
  // Everything that loads nothing comes before pdl_wait(), where it overlaps the previous kernel.
  // That includes the prefetch, because L2 is coherent with that kernel's writes. With `sources`,
  // finding the row takes a load.
  if (p.sources) pdl_wait();
  const Request request = p.request(blockIdx.x);
  const Slice slice({p.logits[request.source], static_cast<int>(p.grid.width)}, params.chunk_packs);
  slice.packs().prefetch(params.prefetch_packs);

  ClusterScan scan;
  ClusterTokens row(slice, p.scale, scan);
  GroupMaxima maxima;
  CandidateList candidates;
  cluster_arrive_after_init();
  if (params.has_filter_tensor) pdl_wait();
  // Each filter is read by a different warp, so that the latencies overlap.
  if (const int name = warp_id(); lane_id() == 0 && name < Option::kCount) {
    const Row option = p.row_of(name, request);
    if (name < Option::kSeed) {
      shared.options[name] = p.options[name].read(option);
    } else {
      shared.key_addresses[name - Option::kSeed] = option.data;
      if (option) prefetch_l2(option.data);
    }
  }
  if (threadIdx.x == Option::kCount * kWarpSize) shared.outputs = p.outputs_of(request);
  __syncthreads();
  const unsigned k = p.resolve(request, shared.options).top_k;
  if (threadIdx.x == 0) shared.resolved = p.resolve(request, shared.options);
  cluster_wait();
  pdl_wait();

  const bool prepares_key = warp_id() == warps_in_cta() - 1;
  const bool writes_result = blockIdx.y == 0 && threadIdx.x == 0;
  const bool has_small_k = k > 0 && k <= CandidateList::kMaxK;
  float row_max = 0, threshold = p.lowest();
  bool is_listed = false;
  if (has_small_k) {
    StripedRow stripes(slice.packs());
    maxima.send(stripes.find_thread_max());
    // The next kernel starts only once the row has been read. Any earlier is up to 13% slower.
    pdl_launch_dependents();
    if (prepares_key) shared.read_key(p);
    const TopKBound top = maxima.bound_top_k(k);
    row_max = top.row_max;
    // For k > 1, this is not yet the final threshold. It bounds the candidates from below.
    threshold = at_least(top.bound, threshold);
    is_listed = p.can_draw(shared.resolved, row_max) && candidates.gather(stripes, threshold, scan);
  }

  std::uint64_t raw_mass = 0;
  if (!is_listed || p.needs_raw_mass()) {
    slice.start_loading();
    if (prepares_key && !has_small_k) shared.read_key(p);
    if (prepares_key && !is_listed) shared.start_stream(p);
    row_max = row.finish_loading();
    pdl_launch_dependents();
    if (!p.can_draw(shared.resolved, row_max)) {
      if (!writes_result) return;
      shared.outputs.write_invalid();
      return p.report(p.request(blockIdx.x), shared.options, row_max);
    }
    raw_mass = p.raw_mass(row, row_max);
  }

  const TokenWeights weights(p.probabilities, row_max, shared.resolved.exp2_scale);
  const auto draw_from = [&](auto&& tokens) {
    const RowOptions options = shared.resolved;
    const auto random = [&](std::uint32_t pick) { return shared.random_bits(pick); };
    const Token token = draw(tokens, options, weights, threshold, p.joint ? raw_mass : 0, random);
    if (writes_result) shared.outputs.write_token(token, row_max, raw_mass, p.scale);
  };
  if (is_listed) {
    if (blockIdx.y != 0) return;
    candidates.expect();
    if (prepares_key) shared.start_stream(p);
    candidates.keep_top_k(k);
    if (warp_id() == 0) draw_from(candidates.kept(weights, p.scale));
    return;
  }
  if (k > 1) {
    const float guess = has_small_k ? threshold : row.smallest_warp_max(p.lowest());
    threshold = row.top_k_threshold(k, p.lowest(), guess, row_max);
  }
  draw_from(row);
}

/// True if the options alone show that every row has a small k, and needs nothing but its top k.
bool needs_only_small_top_k(const SamplingParams& p) {
  const Option &k = p.options[Option::kTopK], &temperature = p.options[Option::kTemperature];
  const bool is_greedy = !temperature.rows && temperature.constant.real < kGreedyBelow;
  const bool is_small = !k.rows && k.constant.integer > 0 &&
                        k.constant.integer <= CandidateList::kMaxK &&
                        k.constant.integer < p.grid.width;
  return (is_greedy || is_small) && !p.needs_raw_mass();
}

/// For rows that are read once. They take no smem, which leaves L1 to the loads in flight.
SlicePlan plan_streamed(std::int64_t rows, std::int64_t packs, const Queue& queue) {
  SlicePlan plan{rows, packs, false, 1, 512};
  while (2 * plan.ctas <= queue.max_cluster_size() && 2 * plan.ctas * rows <= queue.sm_count() &&
         plan.chunk_packs() > 1) {
    plan.ctas *= 2;
  }
  // A CTA of 1024 threads fills an SM, and larger clusters of those leave SMs of each GPC unused.
  if (plan.ctas <= 2 && rows <= queue.sm_count() && plan.chunk_packs() > 4) plan.threads = 1024;
  return plan;
}

/// For rows that may take several passes. Where CTAs must share SMs they are made smaller, so that
/// an SM has more of them to run while one waits for its cluster.
SlicePlan plan_resident(std::int64_t rows, std::int64_t packs, const Queue& queue) {
  const SlicePlan plan = plan_slices(rows, packs, queue);
  if (!plan.in_smem || queue.max_cluster_size() == 1) return plan;
  // The capacity is known only for clusters of up to 8 CTAs.
  const int ctas = std::min(plan.ctas, 8);
  if (rows * plan.ctas <= queue.cluster_capacity()[ctas] * ctas) return plan;

  SlicePlan smaller = plan;
  smaller.threads = kMinSliceThreads;
  // Clusters of 16 pack badly into GPCs, so they are chosen only if all of them run at once.
  const bool may_grow = plan.ctas < 8 || rows * plan.ctas <= queue.sm_count();
  if (may_grow && 2 * plan.ctas <= queue.max_cluster_size() && plan.chunk_packs() > 1) {
    smaller.ctas *= 2;
  }
  return smaller.fits() ? smaller : plan;
}

}  // namespace

void sample_cuda(const SamplingParams& p, const Queue& queue) {
  const DType dtype = p.logits.first.dtype;
  const std::int64_t rows = p.grid.rows;
  // A misaligned row may span one more pack.
  const std::int64_t packs = packs_in(p.grid.width, dtype) + !p.logits.aligned_to(kPackBytes);
  const SlicePlan plan = needs_only_small_top_k(p) ? plan_streamed(rows, packs, queue)
                                                   : plan_resident(rows, packs, queue);
  // A row that skips smem needs only its first loads prefetched, and more would delay them.
  constexpr int kPrefetchPacksPerSm = 64 * 1024 / kPackBytes;
  const int prefetch_packs = plan.in_smem ? packs : queue.sm_count() * kPrefetchPacksPerSm / rows;
  const bool has_filter_tensor = std::any_of(
      p.options, p.options + Option::kSeed, [](const Option& option) { return bool(option.rows); });
  with_dtype(dtype, [&]<class T> {
    with_slice<RowPacks<T>>(plan, [&]<class Slice>(const LaunchShape& shape, int chunk_packs) {
      launch(sampling_kernel<Slice>, shape, queue,
             {chunk_packs, prefetch_packs, has_filter_tensor, p});
    });
  });
}

}  // namespace spotweld
