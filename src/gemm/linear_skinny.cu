// out = epilogue(x @ weight^T) for up to 16 rows of 16-bit values. skinny.cuh has the plan.
#include "gemm/epilogue.cuh"
#include "gemm/linear_kernels.hpp"
#include "gemm/skinny.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

struct Params : SkinnyParams {
  Streaming streaming;
};

template <class T, int kGroups>
__device__ __forceinline__ void add(const Slice<kGroups>& slice, float (&sums)[kGroups][4]) {
  const auto& [weights, upper, lower] = slice;
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const uint4& w = weights[group];
    mma<T>(sums[group], {upper.x, lower.x, upper.y, lower.y}, {w.x, w.y});
    mma<T>(sums[group], {upper.z, lower.z, upper.w, lower.w}, {w.z, w.w});
  }
}

/// Blocks of one group leave registers for those of the next kernel.
template <class T, int kGroups>
__global__ void __launch_bounds__((kGroups == 1 ? 24 : kSkinnyWarps) * kWarpSize, 1)
    skinny_kernel(const __grid_constant__ Params p) {
  const std::int64_t first = std::int64_t{blockIdx.x} * kGroups * kMmaColumns;
  release_successor();
  p.streaming.prefetch(p.shape, p.x, p.weight, first);
  const LaneRows<T, kGroups> rows(p.shape, p.x, p.weight, first);
  wait_for_predecessor();

  float sums[kGroups][4] = {};
  const int stride = warps_in_block() * kSpanBytes;
  std::int64_t span = this_warp() * kSpanBytes;
#pragma unroll 1
  for (; span < p.streaming.packed_bytes; span += stride) {
    Slice<kGroups> slices[kSlices];
#pragma unroll
    for (int i = 0; i < kSlices; ++i) slices[i] = rows.packed_slice(span, i);
#pragma unroll
    for (const auto& slice : slices) add<T>(slice, sums);
  }
  for (; span < p.shape.k * std::int64_t{sizeof(T)}; span += stride) {
#pragma unroll 1
    for (int i = 0; i < kSlices; ++i) add<T>(rows.any_slice(span, i, p.shape.k), sums);
  }

  add_warps(sums, p.shape.m, [&](unsigned row, unsigned column, float total) {
    PlainOutput<T, GridRows>{p.epilogue}({0, p.shape.m, p.shape.n}, row, first + column,
                                         Floats<1>{total});
  });
}

}  // namespace

void linear_skinny(const SkinnyParams& p, const Queue& queue) {
  const std::int64_t row_bytes = p.shape.k * size_of(p.dtype());
  const SkinnyPlan plan =
      plan_skinny(p.shape.n, p.shape.k, size_of(p.dtype()), queue.multiprocessors());
  const bool aligned = p.x.rows.aligned_to(kPackBytes) && p.weight.aligned_to(kPackBytes);
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(plan.groups == 1 ? skinny_kernel<T, 1> : skinny_kernel<T, 2>,
           skinny_launch(plan, ceil_div(p.shape.n, plan.groups * kMmaColumns)), queue,
           Params{p, {plan, row_bytes, aligned}});
  });
}

}  // namespace spotweld::gemm
