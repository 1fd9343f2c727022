// The sampler on the GPU. A cluster takes a row and keeps it in shared memory, if it fits. After
// one exchange every block knows the peak, and the row's own options then choose the way:
//
//   k up to 128   A short list goes to the first block, and the others exit (short_list.cuh).
//   a larger k    A radix selection finds the floor. So it does if the list would be too long.
//   otherwise     The whole cluster weighs the row and picks from it (row_tokens.cuh).
//
// Every way ends in draw(), and they all give the same token.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "gpu/radix_select.cuh"
#include "sampling/row_share.cuh"
#include "sampling/row_tokens.cuh"
#include "sampling/sampling_params.hpp"
#include "sampling/short_list.cuh"

namespace spotweld {
namespace {

using namespace gpu;

struct Params {
  int part_packs;
  SamplingParams sampling;
};

/// Inlined, its round keys would hold 20 registers throughout a draw.
__device__ __noinline__ std::uint64_t random_bits(RandomStream stream, std::uint32_t pick) {
  return stream.bits(pick);
}

template <class Share>
__global__ __maxnreg__(64) void sampling_kernel(const __grid_constant__ Params params) {
  const SamplingParams& p = params.sampling;
  __shared__ Number options[Option::kCount];
  __shared__ std::uint64_t first_bits;
  __shared__ Reply reply;
  pdl_launch_dependents();
  if (p.sources) pdl_wait();
  const Request request = p.request(blockIdx.x);
  const Share share(p.logits[request.source], p.grid.width, params.part_packs);
  pdl_wait();
  share.start_loading();

  ClusterScan tally;
  RowTokens row(share, p.scale, tally);
  GroupMaxima maxima;
  ShortList list;
  cluster_arrive_after_init();
  // A warp for each of these, so that their latencies overlap.
  if (const int option = warp_id() - 2; lane_id() == 0 && option < Option::kCount) {
    if (option >= 0) options[option] = p.options[option].read(p.row_of(option, request));
    if (option == -1) reply = p.reply_to(request);
  }
  share.finish_loading();
  const float largest = row.find_largest();
  maxima.send<Share::kThreads>(largest);
  __syncthreads();
  if (threadIdx.x == Share::kThreads - 1) first_bits = random_bits(p.stream(request, options), 0);
  const Rules rules = p.rules(request, options);
  maxima.receive();
  const float peak = maxima.peak();
  const bool answers = blockIdx.y == 0 && threadIdx.x == 0;
  if (!p.can_draw(rules, peak)) {
    if (!answers) return;
    reply.refuse();
    return p.report(p.request(blockIdx.x), options, peak);
  }

  const unsigned k = rules.top_k;
  float floor = p.lowest();
  if (k > 0) {
    floor = at_least(k == 1 ? peak : k <= list.kMaxK ? maxima.bound_for(k) : maxima.least(), floor);
  }
  const std::uint64_t raw_mass = p.raw_mass(row, peak);
  const auto random = [&](std::uint32_t pick) {
    return pick == 0 ? first_bits : random_bits(p.stream(request, options), pick);
  };
  const auto draw_from = [&](auto&& tokens) {
    const Weights weights(p.probabilities, peak, rules.sharpness);
    const Token token = draw(tokens, rules, weights, floor, p.joint ? raw_mass : 0, random);
    if (answers) reply.answer(token, peak, raw_mass, p.scale);
  };

  if (k > 0 && k <= list.kMaxK && list.gather(row, floor, tally)) {
    if (blockIdx.y != 0) return;
    const auto kept = list.keep_top<Share::kThreads>(k, p.scale);
    if (warp_id() == 0) draw_from(kept);
    return;
  }
  if (k > 1) {
    const KthSearch search(k, kDTypeOf<typename Share::Element>, p.lowest(), floor, peak);
    floor = finish_search(search, [&](float from, auto count) {
      row.for_each(from, [&](const Token& token) { count(token.value); });
    });
  }
  draw_from(row);
}

template <class Share>
void launch_sharing(const SamplingParams& p, int blocks, std::int64_t packs, const Queue& queue) {
  const int part_packs = Share::part_packs(packs, blocks);
  const LaunchShape shape{dim3(p.grid.rows, blocks), dim3(Share::kThreads),
                          Share::shared_bytes(part_packs)};
  launch(sampling_kernel<Share>, shape, queue, {part_packs, p});
}

}  // namespace

void sample_in_clusters(const SamplingParams& p, const Queue& queue) {
  const DType dtype = p.logits.first.dtype;
  const std::int64_t packs = packs_in(p.grid.width, dtype) + !p.logits.aligned_to(kPackBytes);
  const int max_blocks = std::bit_floor<unsigned>(queue.cluster_blocks());
  with_dtype(dtype, [&]<class T> {
    using Held = HeldShare<T>;
    using Reread = RereadShare<T>;
    const auto fits = [&](int blocks) {
      return Held::shared_bytes(Held::part_packs(packs, blocks)) <= kMaxSharedBytes;
    };
    const auto gains_from_more = [&](int blocks) {
      return Held::part_packs(packs, blocks) > 1 && 2 * blocks * p.grid.rows <= queue.sm_count();
    };
    int blocks = 1;
    while (blocks < max_blocks && (!fits(blocks) || gains_from_more(blocks))) blocks *= 2;
    if (fits(blocks)) return launch_sharing<Held>(p, blocks, packs, queue);
    launch_sharing<Reread>(p, std::min(blocks, GroupMaxima::kMaxThreads / Reread::kThreads), packs,
                           queue);
  });
}

}  // namespace spotweld
