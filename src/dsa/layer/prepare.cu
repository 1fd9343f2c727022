// The DSA layer's prepare kernel on the GPU (see prepare_params.hpp). A CTA handles one token.
//
// Sixteen warps compute out = x * rsqrt(mean(x^2) + eps) * weight in FP32, and round once. A
// seventeenth looks up the slot meanwhile, because that takes two dependent trips to memory. CTAs
// past the last token prefetch the next matmul's weight.
#include "dsa/layer/prepare_params.hpp"
#include "gpu/runtime/launch.cuh"
#include "gpu/sm90/barrier.cuh"
#include "gpu/warp.cuh"
#include "gpu/weight_prefetch.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;

__global__ void __launch_bounds__(kThreads + kWarpSize)
    prepare_kernel(const __grid_constant__ PrepareParams p) {
  __shared__ float warp_squares[kWarps];
  const std::int64_t t = blockIdx.x;
  const float* x = p.x[t].as<float>();
  const float* weight = p.weight.as<float>();
  const int width = p.width;
  pdl_launch_dependents();
  for (int i = threadIdx.x * 32; t == 0 && i < width; i += blockDim.x * 32) {
    prefetch_l2(weight + i * p.weight.step);
  }
  if (t == 0 && warp_id() == kWarps) prefetch_l2(p.page_table.positions.data);
  pdl_wait();
  if (t >= p.page_table.num_tokens)
    return prefetch_weight(p.weight_prefetch, p.page_table.num_tokens);
  if (warp_id() == kWarps) {
    if (lane_id() == 0) p.slots[t] = p.slot_of(t);
    return;
  }

  float squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < width; i += kThreads) squares = fmaf(x[i], x[i], squares);
  squares = lane_sum(squares, kWarpSize);
  if (lane_id() == 0) warp_squares[warp_id()] = squares;
  NamedBarrier{1, kThreads}.sync();
  const float rstd = p.inverse_rms(lane_sum(warp_squares[lane_id() % kWarps], kWarps));
#pragma unroll 4
  for (int i = threadIdx.x; i < width; i += kThreads) {
    set_value(p.out[t], i, x[i] * rstd * weight[i * p.weight.step]);
  }
}

}  // namespace

void prepare_cuda(const PrepareParams& p, const Queue& queue) {
  const unsigned ctas = with_prefetch_ctas(p.page_table.num_tokens, p.weight_prefetch, queue);
  launch(prepare_kernel, {.grid = ctas, .block = kThreads + kWarpSize}, queue, p);
}

}  // namespace spotweld::dsa
