// A block has a token. Its last warp finds the slot, which takes two trips to memory, while the
// others normalize.
#include "dsa/prepare_params.hpp"
#include "dsa/scouts.cuh"
#include "gpu/barrier.cuh"
#include "gpu/launch.cuh"
#include "gpu/warp.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;

__global__ void __launch_bounds__(kThreads + kWarpSize)
    prepare_kernel(const __grid_constant__ PrepareParams p) {
  __shared__ float by_warp[kWarps];
  const std::int64_t t = blockIdx.x;
  const float* x = p.x[t].as<float>();
  const float* weight = p.weight.as<float>();
  const int width = p.width;
  release_successor();
  for (int i = threadIdx.x * 32; t == 0 && i < width; i += blockDim.x * 32) {
    prefetch_l2(weight + i * p.weight.step);
  }
  if (t == 0 && this_warp() == kWarps) prefetch_l2(p.tokens.positions.data);
  wait_for_predecessor();
  if (t >= p.tokens.count) return scout(p.ahead, p.tokens.count);
  if (this_warp() == kWarps) {
    if (this_lane() == 0) p.slots[t] = p.slot_of(t);
    return;
  }

  const auto add = [](float a, float b) { return a + b; };
  float squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < width; i += kThreads) squares = fmaf(x[i], x[i], squares);
  squares = lane_reduce(squares, kWarpSize, add);
  if (this_lane() == 0) by_warp[this_warp()] = squares;
  WarpsBarrier{1, kThreads}.arrive_and_wait();
  const float r = p.inverse_rms(lane_reduce(by_warp[this_lane() % kWarps], kWarps, add));
#pragma unroll 4
  for (int i = threadIdx.x; i < width; i += kThreads) {
    set_value(p.out[t], i, x[i] * r * weight[i * p.weight.step]);
  }
}

}  // namespace

void prepare_cuda(const PrepareParams& p, const Queue& queue) {
  const unsigned blocks = with_scouts(p.tokens.count, p.ahead, queue);
  launch(prepare_kernel, {.grid = blocks, .block = kThreads + kWarpSize}, queue, p);
}

}  // namespace spotweld::dsa
