// Chooses how Hopper's prefill kernels hand out their work tiles. A work counter balances any
// costs, but zeroing it takes a launch, so it is used only where a fixed order might not be
// balanced.
#include "attention/sm90/pipelines.cuh"

namespace spotweld::fmha {
namespace {

__global__ void zero_counter_kernel(unsigned* counter) {
  gpu::pdl_launch_dependents();
  gpu::pdl_wait();
  *counter = 0;
}

}  // namespace

PrefillGrid prepare_prefill_grid(const Params& p, unsigned* work_counter, const gpu::Queue& queue) {
  using Order = PrefillOrder<kSm90Rows>;
  const unsigned tiles = Order::count(p), ctas = std::min<unsigned>(tiles, queue.sm_count());
  if (tiles <= 3 * ctas || Order::is_sorted_by_cost(p)) return {ctas, nullptr};
  gpu::launch(zero_counter_kernel, {1, 1}, queue, work_counter);
  return {ctas, work_counter};
}

}  // namespace spotweld::fmha
