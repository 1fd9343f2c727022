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
// One cluster of up to 16 CTAs takes a row, and keeps it in smem, so that memory is read once
// (logits_slice.cuh). A row of more than 1.4 MB, or 88 KB without clusters, is read again through
// L2 in every pass. The kernel runs these steps:
//
//   1. The CTAs exchange the maxima of 256 groups of columns, which also gives the row max.
//   2. Top-k. For k up to 128, those maxima give a bound that at least k tokens reach. If no more
//      than 256 do, they go to CTA 0 to be ranked, and the other CTAs exit (small_top_k.cuh).
//      Otherwise a radix select over the cluster finds the threshold.
//   3. draw() sums the masses and picks a token, on one warp for a ranked list and on the whole
//      cluster for a row (token_sets.cuh).
//   4. Top-p's threshold is never computed. A pick is accepted if the mass above it is below p.
//      Otherwise step 3 is repeated on the larger tokens. About ln(1 / p) picks are rejected.
//
// Integer sums do not depend on their order, so every path and cluster size gives the same token.
// The CPU rounds the exponential differently, and on rare rows it draws another token.
//
// Small batches are bound by the latency of the cluster's exchanges, and a cluster reads at the
// rate of one GPC. On large batches, top-p with no top-k takes two to five times as long as reading
// the logits, because it exponentiates all of them and makes another pass for each pick. Top-k
// takes twice as long when the large logits crowd into a few groups, as in a vocabulary ordered by
// frequency, because the candidate list then overflows.
#include <cstdint>

#include "gpu/radix_select.cuh"
#include "sampling/logits_slice.cuh"
#include "sampling/sampling_params.hpp"
#include "sampling/small_top_k.cuh"
#include "sampling/token_sets.cuh"

namespace spotweld {
namespace {

using namespace gpu;

static_assert(kMaxSliceThreads <= GroupMaxima::kMaxThreads);

struct KernelParams {
  int chunk_packs;
  SamplingParams sampling;
};

/// Not inlined, because Philox's round keys would then occupy 20 registers throughout the draw.
__device__ __noinline__ std::uint64_t random_bits(RandomStream stream, std::uint32_t pick) {
  return stream.bits(pick);
}

template <class Slice>
__global__ __maxnreg__(64) void sampling_kernel(const __grid_constant__ KernelParams params) {
  const SamplingParams& p = params.sampling;
  __shared__ OptionValue options[Option::kCount];
  __shared__ std::uint64_t first_bits;
  __shared__ SampleOutputs outputs;
  pdl_launch_dependents();
  // With `sources`, finding the row takes a load, so the wait must come first. Otherwise the
  // address arithmetic overlaps the previous kernel.
  if (p.sources) pdl_wait();
  const Request request = p.request(blockIdx.x);
  const Slice slice({p.logits[request.source], static_cast<int>(p.grid.width)}, params.chunk_packs);
  pdl_wait();
  slice.start_loading();

  ClusterScan scan;
  ClusterTokens row(slice, p.scale, scan);
  GroupMaxima maxima;
  CandidateList candidates;
  cluster_arrive_after_init();
  // Each option is read by a different warp, so that the latencies overlap. Warp 1 computes the
  // output addresses.
  if (const int option = warp_id() - 2; lane_id() == 0 && option < Option::kCount) {
    if (option >= 0) options[option] = p.options[option].read(p.row_of(option, request));
    if (option == -1) outputs = p.outputs_of(request);
  }
  slice.finish_loading();
  const float thread_max = row.find_thread_max();
  maxima.send<Slice::kThreads>(thread_max);
  __syncthreads();
  if (threadIdx.x == Slice::kThreads - 1) first_bits = random_bits(p.stream(request, options), 0);
  const RowOptions resolved = p.resolve(request, options);
  maxima.receive();
  const float row_max = maxima.row_max();
  const bool writes_result = blockIdx.y == 0 && threadIdx.x == 0;
  if (!p.can_draw(resolved, row_max)) {
    if (!writes_result) return;
    outputs.write_invalid();
    return p.report(p.request(blockIdx.x), options, row_max);
  }

  const unsigned k = resolved.top_k;
  // For k > 1, this is not yet the final threshold. It bounds the candidates from below, or serves
  // as the radix select's first guess.
  float threshold = p.lowest();
  if (k > 0) {
    threshold = at_least(k == 1                  ? row_max
                         : k <= candidates.kMaxK ? maxima.top_k_bound(k)
                                                 : maxima.smallest_max(),
                         threshold);
  }
  const std::uint64_t raw_mass = p.raw_mass(row, row_max);
  const auto random = [&](std::uint32_t pick) {
    return pick == 0 ? first_bits : random_bits(p.stream(request, options), pick);
  };
  const auto draw_from = [&](auto&& tokens) {
    const TokenWeights weights(p.probabilities, row_max, resolved.exp2_scale);
    const Token token = draw(tokens, resolved, weights, threshold, p.joint ? raw_mass : 0, random);
    if (writes_result) outputs.write_token(token, row_max, raw_mass, p.scale);
  };

  if (k > 0 && k <= candidates.kMaxK && candidates.gather(row, threshold, scan)) {
    if (blockIdx.y != 0) return;
    const auto kept = candidates.keep_top_k<Slice::kThreads>(k, p.scale);
    if (warp_id() == 0) draw_from(kept);
    return;
  }
  if (k > 1) {
    const RadixSelect search(k, kDTypeOf<typename Slice::Element>, p.lowest(), threshold, row_max);
    threshold = cluster_radix_select(search, [&](float from, auto count) {
      row.for_each(from, [&](const Token& token) { count(token.value); });
    });
  }
  draw_from(row);
}

}  // namespace

void sample_cuda(const SamplingParams& p, const Queue& queue) {
  const DType dtype = p.logits.first.dtype;
  // A misaligned row may span one more pack.
  const std::int64_t packs = packs_in(p.grid.width, dtype) + !p.logits.aligned_to(kPackBytes);
  with_dtype(dtype, [&]<class T> {
    with_slice<RowPacks<T>>(p.grid.rows, packs, queue,
                            [&]<class Slice>(const LaunchShape& shape, int chunk_packs) {
                              launch(sampling_kernel<Slice>, shape, queue, {chunk_packs, p});
                            });
  });
}

}  // namespace spotweld
