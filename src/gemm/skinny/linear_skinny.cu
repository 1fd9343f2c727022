// out = epilogue(x @ weight^T) for up to 16 rows of 16-bit values. skinny.cuh has the plan.
#include "gemm/epilogue/epilogue.cuh"
#include "gemm/linear_kernels.hpp"
#include "gemm/skinny/skinny.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

template <class Matmuls>
struct Params {
  Matmuls matmuls;
  Streaming streaming;
};

template <class T, int kGroups>
__device__ __forceinline__ void add(const Slice<kGroups>& slice, float (&sums)[kGroups][4]) {
  const auto& [weights, upper, lower] = slice;
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    mma_packs<T>(sums[group], upper, lower, weights[group]);
  }
}

__device__ constexpr bool overlaps_predecessor(const SkinnyParams&) { return false; }
__device__ bool overlaps_predecessor(const LinearStack& stack) {
  return stack.overlaps_predecessor;
}

/// Blocks of one group leave registers for those of the next kernel.
template <class T, int kGroups, class Matmuls>
__global__ void __launch_bounds__((kGroups == 1 ? 24 : kSkinnyWarps) * kWarpSize, 1)
    skinny_kernel(const __grid_constant__ Params<Matmuls> params) {
  const auto& p = matmul_at(params.matmuls, blockIdx.z);
  const Streaming& streaming = params.streaming;
  const std::int64_t first = std::int64_t{blockIdx.x} * kGroups * kMmaColumns;
  pdl_launch_dependents();
  if (!overlaps_predecessor(params.matmuls)) streaming.prefetch(p.shape, p.x, p.weight, first);
  const LaneRows<T, kGroups> rows(p.shape, p.x, p.weight, first);
  overlaps_predecessor(params.matmuls) ? fence_acquire_gpu() : pdl_wait();

  float sums[kGroups][4] = {};
  const int stride = warps_in_block() * kSpanBytes;
  std::int64_t span = warp_id() * kSpanBytes;
#pragma unroll 1
  for (; span < streaming.packed_bytes; span += stride) {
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
    PlainOutput<T, decltype(p.x)>{p.epilogue}({0, p.shape.m, p.shape.n}, row, first + column,
                                              Floats<1>{total});
  });
  // The next kernel waits for this one alone, so this one must not end before its predecessor.
  const bool is_last = blockIdx.x + 1 == gridDim.x && blockIdx.z + 1 == gridDim.z;
  if (overlaps_predecessor(params.matmuls) && is_last) pdl_wait();
}

}  // namespace

void linear_skinny(const SkinnyParams& p, const Queue& queue) {
  const std::int64_t row_bytes = p.shape.k * size_of(p.dtype());
  const SkinnyPlan plan = plan_skinny(p.shape.n, p.shape.k, size_of(p.dtype()), queue.sm_count());
  const bool aligned = p.x.rows.aligned_to(kPackBytes) && p.weight.aligned_to(kPackBytes);
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(plan.groups == 1 ? skinny_kernel<T, 1, SkinnyParams> : skinny_kernel<T, 2, SkinnyParams>,
           skinny_launch(plan, ceil_div(p.shape.n, plan.groups * kMmaColumns)), queue,
           {p, {plan, row_bytes, aligned}});
  });
}

void linear_skinny(const LinearStack& stack, const Queue& queue) {
  constexpr int kGroups = 2, kRows = kGroups * kMmaColumns;
  const LinearParams& p = stack.first;
  const std::int64_t row_bytes = p.shape.k * size_of(p.dtype());
  SkinnyPlan plan =
      plan_skinny(stack.count * p.shape.n, p.shape.k, size_of(p.dtype()), queue.sm_count());
  const bool aligned = p.x.aligned_to(kPackBytes) && p.weight.aligned_to(kPackBytes) &&
                       stack.x_bytes % kPackBytes == 0 && stack.weight_bytes % kPackBytes == 0;
  Streaming streaming(plan, row_bytes, aligned);
  constexpr int kSparingBytes = 4096;  // Enough to cover the launch. None costs a step 2 us.
  if (stack.spares_l2) streaming.prefetched_bytes = kSparingBytes;
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(skinny_kernel<T, kGroups, LinearStack>,
           skinny_launch(plan, dim3(ceil_div(p.shape.n, kRows), 1, stack.count)), queue,
           {stack, streaming});
  });
}

}  // namespace spotweld::gemm
