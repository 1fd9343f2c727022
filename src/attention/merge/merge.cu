// merge_attention on the GPU. The arithmetic is FP32, and the output is rounded once.
//
// A team of at most one warp takes a row, and each of its threads computes the row's weights for
// itself. A thread takes one pack of each part at a time, and loads the first ones together with
// the LSEs.
#include <algorithm>

#include "attention/merge/merge_params.hpp"
#include "gpu/rows/prefetch.cuh"

namespace spotweld::fmha {
namespace {

using namespace gpu;

template <class T, template <class> class Where>
__global__ __launch_bounds__(RowTeam::kSharedCtaThreads) void merge_attention_kernel(
    const __grid_constant__ MergeParams p) {
  using Int = typename Where<T>::Int;
  pdl_launch_dependents();
  const auto row = team_row<Int>();
  if (row >= p.grid.rows) return;
  const auto index = p.grid.locate(row);
  const Row out_a = assume_dtype<T>(p.out_a[index]), out_b = assume_dtype<T>(p.out_b[index]);
  const Row lse_a = p.lse_a[index], lse_b = p.lse_b[index];
  const Row out = p.out[index], lse = p.lse[index];
  const RowFragment<T, 1, Where> first(0, p.grid.width);
  // Without these prefetches, ptxas waits for the LSEs before it loads the first packs.
  prefetch_l2(assume_present(out_a), first);
  prefetch_l2(assume_present(out_b), first);
  Where<T> where = first[0];
  pdl_wait();

  Pack<T> a = load_pack<T>(out_a, where), b = load_pack<T>(out_b, where);
  const float lses[] = {*lse_a.as<float>(), *lse_b.as<float>()};
  // In place, the whole team must have read the LSEs before one of them is overwritten.
  __syncwarp();
  const RowMerge merge(lses[0], lses[1]);
#pragma unroll 1
  for (Int iteration = 1;; ++iteration) {
    store_pack(out, where, Pack<T>::narrow(merge(a.widen(), b.widen())));
    where = Where<T>(pack_column<T>(iteration), p.grid.width);
    if (!where.inside) break;
    a = load_pack<T>(out_a, where), b = load_pack<T>(out_b, where);
  }
  if (threadIdx.x == 0) *lse.as<float>() = merge.lse();
}

}  // namespace

void merge_attention_cuda(const MergeParams& p, const Queue& queue) {
  const DType dtype = p.out.first.dtype;
  const std::int64_t packs = packs_in(p.grid.width, dtype);
  const int threads = RowTeam::legal_threads(std::min<std::int64_t>(packs, kWarpSize));
  const LaunchShape shape = one_team_per_row({threads, ceil_div(packs, threads)}, p.grid.rows);
  const bool aligned = takes_aligned_packs(p.grid, dtype) && takes_aligned_packs(p.out_a) &&
                       takes_aligned_packs(p.out_b) && takes_aligned_packs(p.out) &&
                       p.lse_a.compact() && p.lse_b.compact() && p.lse.compact();
  with_dtype(dtype, [&]<class T> {
    const auto kernel = aligned ? merge_attention_kernel<T, AlignedPackCoord>
                                : merge_attention_kernel<T, AnyPackCoord>;
    launch(kernel, shape, queue, p);
  });
}

}  // namespace spotweld::fmha
