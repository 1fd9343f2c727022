// Fills RoPE's cos and sin tables, with one thread per angle. The kernel is bound by FP64
// throughput, which matters little because it runs once per model.
#include "gpu/ptx.cuh"
#include "gpu/runtime/launch.cuh"
#include "rope/rope_tables.hpp"

namespace spotweld {
namespace {

constexpr int kThreads = 128;

__global__ void rope_tables_kernel(const __grid_constant__ TableParams p) {
  gpu::pdl_launch_dependents();
  const std::int64_t angle = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  gpu::pdl_wait();
  if (angle < p.positions * p.pairs) p.write(angle / p.pairs, angle % p.pairs);
}

}  // namespace

void rope_tables_cuda(const TableParams& p, const gpu::Queue& queue) {
  const dim3 grid(ceil_div(p.positions * p.pairs, kThreads));
  gpu::launch(rope_tables_kernel, {.grid = grid, .block = kThreads}, queue, p);
}

}  // namespace spotweld
