// The attention kernel for float32, for heads wider than 256, and for rows that are not aligned.
//
// A CTA computes one head of one query, all in FP32. Its warps take turns with runs of 4 keys, by
// their positions, and lane l owns every 32nd column from l on. The warps join their results
// through smem.
#include "attention/gather.cuh"
#include "attention/online_softmax.cuh"
#include "attention/schedule.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::fmha {
namespace {

using namespace gpu;

constexpr int kSimtWarps = 8, kSimtKeys = 4;

/// Reads a column of a head at `address`, which is null for an absent key.
__device__ __forceinline__ float element_at(const Row& layout, const std::byte* address,
                                            int column) {
  if (address == nullptr) return 0;
  const Row row{const_cast<std::byte*>(address), layout.step, layout.dtype};
  return row.dtype == DType::kFloat8E4M3 ? decode_e4m3(row.as<std::uint8_t>()[column * row.step])
                                         : value_at(row, column);
}

__global__ void __launch_bounds__(kSimtWarps* kWarpSize)
    attention_simt_kernel(const __grid_constant__ Params p) {
  __shared__ float q[kMaxHeadDim], acc[kSimtWarps][kMaxHeadDim];
  __shared__ float2 warp_stats[kSimtWarps];
  pdl_wait();
  pdl_launch_dependents();
  if (blockIdx.x == 0) p.report_faults(threadIdx.x, blockDim.x);
  const unsigned heads = p.heads(), lane = lane_id();
  SequenceSearch search;
  for (unsigned number = blockIdx.x;; number += gridDim.x) {
    const auto [sequence, piece] =
        search.find(p, number, [&](const Sequence& s) { return s.queries * heads; });
    if (sequence.queries == 0) return;
    const int query = piece / heads, kv_head = p.group(piece % heads).quotient;
    const RowIndex row{piece % heads, sequence.first_query + query, sequence.index};
    for (int i = threadIdx.x; i < p.qk_dim; i += blockDim.x) q[i] = value_at(p.q[row], i);
    float* my_acc = acc[warp_id()];
    for (int i = lane; i < p.v_dim; i += kWarpSize) my_acc[i] = 0;
    __syncthreads();

    const ScoreScale scale = p.score_scale(kv_head);
    const KeyRange seen = p.visible(sequence, query, query);
    constexpr int kStride = kSimtWarps * kSimtKeys;
    RowStats stats;
    for (int key = seen.begin / kStride * kStride + warp_id() * kSimtKeys; key < seen.end;
         key += kStride) {
      const std::byte *k[kSimtKeys], *v[kSimtKeys];
#pragma unroll
      for (int j = 0; j < kSimtKeys; ++j) {
        const KeyLocation location(p, sequence, seen, key + j);
        location.report_bad_page(p);
        k[j] = location.address(p, p.kv.k, kv_head), v[j] = location.address(p, p.kv.v, kv_head);
      }
      using Keys = Floats<kSimtKeys>;
      Keys dots = {};
      for (int i = lane; i < p.qk_dim; i += kWarpSize) {
        dots = fma(Keys::from([&](int j) { return element_at(p.kv.k.first, k[j], i); }),
                   Keys::all(q[i]), dots);
      }
      const auto scores = Keys::from([&](int j) {
        const float dot = lane_sum(dots[j], kWarpSize);
        if (!seen.contains(key + j)) return -kInfinity;
        return (p.softcap != 0 ? tanhf(dot * scale.before_tanh) : dot) * scale.log2;
      });
      const float max = fmaxf(stats.max, scores.largest()),
                  correction = exp2_approx(stats.max - max);
      const Keys weights = exp2(scores - Keys::all(max));
      stats = {max, fmaf(stats.sum, correction, weights.sum())};
      for (int i = lane; i < p.v_dim; i += kWarpSize) {
        const auto values = Keys::from([&](int j) { return element_at(p.kv.v.first, v[j], i); });
        my_acc[i] = fmaf(my_acc[i], correction, (values * weights).sum());
      }
    }
    if (lane == 0) warp_stats[warp_id()] = {stats.max, stats.sum};
    __syncthreads();

    for (int column = threadIdx.x; column < p.v_dim; column += blockDim.x) {
      PartialRow<1> total;
      for (int warp = 0; warp < kSimtWarps; ++warp)
        total.add({{warp_stats[warp].x, warp_stats[warp].y}, {acc[warp][column]}});
      set_value(p.out[row], column, total.finish(p, row, column == 0)[0]);
    }
    __syncthreads();
  }
}

}  // namespace

void attention_simt(const Params& p, const Queue& queue) {
  const std::int64_t rows =
      std::int64_t{p.max_queries} * p.heads() * (p.cu_seqlens_q ? 1 : p.num_sequences);
  const auto ctas = std::min<std::int64_t>(rows, 16 * queue.sm_count());
  launch(attention_simt_kernel, {dim3(ctas), kSimtWarps * kWarpSize}, queue, p);
}

}  // namespace spotweld::fmha
