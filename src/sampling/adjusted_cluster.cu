// The general sampler on the GPU. adjusted_task.hpp has the algorithm, and sampling_cluster.cu
// describes the filters and the masses.
//
// One cluster takes a row. It adjusts the logits as it loads them, and keeps them in smem as FP32.
// A row of more than 360448 tokens, or 22528 without clusters, is adjusted again in every pass.
//
// The rows of a verification run side by side, each as if the drafts before it had been accepted. A
// second kernel, with a thread for each sequence, then discards what follows the first rejection.
#include <cstdint>

#include "sampling/adjusted_task.hpp"
#include "sampling/adjusted_tokens.cuh"

namespace spotweld {
namespace {

using namespace gpu;

struct AdjustedKernelParams {
  int chunk_packs;
  AdjustedParams sampling;
};

template <class Slice>
__global__ __maxnreg__(64) void adjusted_kernel(
    const __grid_constant__ AdjustedKernelParams params) {
  const AdjustedParams& p = params.sampling;
  __shared__ RequestState state;
  pdl_launch_dependents();
  const Slice slice(AdjustedPacks(p.grid.width), params.chunk_packs);
  ClusterScan scan;
  AdjustedTokens<Slice> tokens(slice, p.scale, scan);
  cluster_arrive_after_init();
  if (threadIdx.x == 0) state.request = p.request(blockIdx.x);
  __syncthreads();

  pdl_wait();
  // Each option is read by a different warp, so that the latencies overlap.
  if (lane_id() == 0 && warp_id() < kOptionsWithPenalties) {
    state.values[warp_id()] = p.read_option(warp_id(), state.request);
  }
  __syncthreads();
  if (threadIdx.x == 0) state.options = p.resolve(state.request, state.values);
  __syncthreads();
  cluster_wait();
  AdjustedTask(p, state, tokens).run();
}

__global__ void first_rejection_kernel(const __grid_constant__ AdjustedParams p) {
  pdl_launch_dependents();
  pdl_wait();
  const std::int64_t sequence = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (sequence < p.grid.extent[1]) p.end_at_first_rejection(sequence);
}

}  // namespace

void sample_adjusted_cuda(const AdjustedParams& p, const Queue& queue) {
  const std::int64_t packs = packs_in(p.grid.width, DType::kFloat32);
  with_slice<AdjustedPacks>(plan_slices(p.grid.rows, packs, queue),
                            [&]<class Slice>(const LaunchShape& shape, int chunk_packs) {
                              launch(adjusted_kernel<Slice>, shape, queue, {chunk_packs, p});
                            });
  if (!p.verifies()) return;
  launch(first_rejection_kernel, {dim3(ceil_div(p.grid.extent[1], kWarpSize)), dim3(kWarpSize)},
         queue, p);
}

}  // namespace spotweld
