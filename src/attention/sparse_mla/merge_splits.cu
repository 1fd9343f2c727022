// The second kernel of split-KV, which combines the splits' partial outputs by their LSEs:
//
//   weight[s] = row_sum[s] * 2^(row_max[s] - max(row_max))
//   out       = cache scale * sum(weight[s] * partial_out[s]) / sum(weight[s])
//
// A CTA handles one head of one token, and a thread owns 8 of its columns. The splits are loaded 17
// at a time, which covers a decode step with a top-k of 2048 and a tail. Lane i computes the weight
// of split i and broadcasts it. The sums are FP32 and run in the order of the splits, so the result
// is deterministic, and it is rounded once.
#include "attention/sparse_mla/split_kv.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

/// Drops the L2 lines that lie wholly inside a range, without writing them back. Nothing reads the
/// partial outputs again, and on an H100 their write-back would cost a step of 16 tokens 3.5 us.
/// All threads of the CTA must call this.
__device__ __forceinline__ void discard(const uint4* first, const uint4* end) {
  constexpr std::uintptr_t kCacheLineBytes = 128;
  const auto first_line = round_up(reinterpret_cast<std::uintptr_t>(first), kCacheLineBytes);
  __syncthreads();
  for (auto line = first_line + threadIdx.x * kCacheLineBytes;
       line + kCacheLineBytes <= reinterpret_cast<std::uintptr_t>(end);
       line += blockDim.x * kCacheLineBytes) {
    discard_l2(reinterpret_cast<const void*>(line));
  }
}

template <class T>
__global__ void __launch_bounds__(2 * kWarpSize, 8)
    merge_splits_kernel(const __grid_constant__ SparseMlaParams p) {
  constexpr int kInFlight = 17;
  const unsigned packs = p.cache.width / 8, pack = min(threadIdx.x, packs - 1);
  const int num_splits = p.splits.count;
  const std::int64_t first = std::int64_t{blockIdx.x} * num_splits;
  const auto* all_stats = static_cast<const float2*>(p.partial_stats) + first;
  const auto* partials = static_cast<const uint4*>(p.partial_out) + first * packs;
  const uint4* thread_partials = partials + WorkTile::partial_pack_index(pack, packs);
  const Row out = p.out[RowIndex{blockIdx.x % p.heads, blockIdx.x / p.heads, 0}];
  pdl_launch_dependents();
  pdl_wait();

  Floats<8> acc = {};
  auto [row_max, row_sum] = SoftmaxStats();
  float2 stats;
  uint4 fetched[kInFlight];
  const auto fetch = [&](int split) {
    const unsigned count = min(num_splits - split, kInFlight);
    stats = lane_id() < count ? all_stats[split + lane_id()] : float2{row_max, 0};
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      fetched[i] = thread_partials[std::uint64_t{split + min(i, count - 1)} * packs];
    }
  };
  // The loads come before the loop and at its end. At the top of its body, ptxas would sink most of
  // them to their uses.
  fetch(0);
#pragma unroll 1
  for (int next = kInFlight;; next += kInFlight) {
    const float new_max = fmaxf(row_max, lane_max(stats.x, kWarpSize));
    const float rescale = exp2_approx(row_max - new_max);
    const float weights = stats.y * exp2_approx(stats.x - new_max);
    row_max = new_max, row_sum *= rescale, acc = acc * acc.all(rescale);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = __shfl_sync(kFullMask, weights, i);
      // Past the last split, `fetched` repeats that split, and the weight is zero.
      const Pack<__half> partial{weight == 0 ? uint4{} : fetched[i]};
      acc = fma(partial.widen(), acc.all(weight), acc);
      row_sum += weight;
    }
    if (next >= num_splits) break;
    fetch(next);
  }
  const float factor = row_sum == 0 ? 0 : p.cache.load_scale() / row_sum;
  if (threadIdx.x < packs) out.as<uint4>()[pack] = Pack<T>::narrow(acc * acc.all(factor)).bits;
  discard(partials, partials + std::int64_t{num_splits} * packs);
}

}  // namespace

void merge_splits(const SparseMlaParams& p, const Queue& queue) {
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    launch(merge_splits_kernel<T>,
           {dim3(p.page_table.num_tokens * p.heads), dim3(round_up(p.cache.width / 8, kWarpSize))},
           queue, p);
  });
}

}  // namespace spotweld::dsa
