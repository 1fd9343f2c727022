// out = epilogue(x @ weight^T) for up to 16 rows of 16-bit values, on Ampere or later. skinny.cuh
// describes the method. The accumulation is in FP32, and the epilogue rounds once.
#include "gemm/epilogue/epilogue.cuh"
#include "gemm/linear_kernels.hpp"
#include "gemm/skinny/skinny.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

template <class Batch>
struct Params {
  Batch batch;
  std::int64_t aligned_bytes;
  SkinnyPrefetch prefetch;
};

template <class T, int kNTiles>
__device__ __forceinline__ void mma_slice(const Slice<kNTiles>& slice, float (&acc)[kNTiles][4]) {
  const auto& [weights, upper, lower] = slice;
#pragma unroll
  for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
    mma_packs<T>(acc[n_tile], upper, lower, weights[n_tile]);
  }
}

__device__ constexpr bool overlaps_predecessor(const SkinnyParams&) { return false; }
__device__ bool overlaps_predecessor(const LinearBatch& batch) {
  return batch.overlaps_predecessor;
}

/// With one MMA tile, the launch bound is 24 warps although fewer run. That caps the registers of a
/// thread, so that the PDL successor fits on the SM too.
template <class T, int kNTiles, class Batch>
__global__ void __launch_bounds__((kNTiles == 1 ? 24 : kSkinnyWarps) * kWarpSize, 1)
    skinny_kernel(const __grid_constant__ Params<Batch> params) {
  const auto& p = batch_entry(params.batch, blockIdx.z);
  const SkinnyPrefetch& prefetch = params.prefetch;
  const std::int64_t first_column = std::int64_t{blockIdx.x} * kNTiles * kMmaColumns;
  pdl_launch_dependents();
  if (!overlaps_predecessor(params.batch)) prefetch.start(p.shape, p.x, p.weight, first_column);
  const LaneRows<T, kNTiles> rows(p.shape, p.x, p.weight, first_column);
  // Without pdl_wait(), L1 may hold stale inputs, so a fence invalidates it. LinearBatch says when
  // a launch may put off its wait.
  if (overlaps_predecessor(params.batch)) {
    fence_acquire_gpu();
  } else {
    prefetch.wait(p.shape, p.weight, first_column);
  }

  float acc[kNTiles][4] = {};
  const int stride = warps_in_cta() * kSkinnyChunkBytes;
  std::int64_t chunk = warp_id() * kSkinnyChunkBytes;
#pragma unroll 1
  for (; chunk < params.aligned_bytes; chunk += stride) {
    Slice<kNTiles> slices[kSlices];
#pragma unroll
    for (int i = 0; i < kSlices; ++i) slices[i] = rows.aligned_slice(chunk, i);
#pragma unroll
    for (const auto& slice : slices) mma_slice<T>(slice, acc);
  }
  for (; chunk < p.shape.k * std::int64_t{sizeof(T)}; chunk += stride) {
#pragma unroll 1
    for (int i = 0; i < kSlices; ++i) mma_slice<T>(rows.any_slice(chunk, i, p.shape.k), acc);
  }

  reduce_warps(acc, p.shape.m, [&](unsigned row, unsigned column, float total) {
    PlainOutput<T, decltype(p.x)>{p.epilogue}({0, p.shape.m, p.shape.n}, row, first_column + column,
                                              Floats<1>{total});
  });
  // The next kernel's pdl_wait() covers only this kernel, so one CTA must outlast the predecessor.
  const bool is_last = blockIdx.x + 1 == gridDim.x && blockIdx.z + 1 == gridDim.z;
  if (overlaps_predecessor(params.batch) && is_last) pdl_wait();
}

}  // namespace

void linear_skinny(const SkinnyParams& p, const Queue& queue) {
  const std::int64_t row_bytes = p.shape.k * size_of(p.dtype());
  const SkinnyPlan plan =
      plan_skinny(p.shape.n, p.shape.k, size_of(p.dtype()), Hardware::of(queue));
  const std::int64_t aligned =
      aligned_bytes(row_bytes, p.x.rows.aligned_to(kPackBytes) && p.weight.aligned_to(kPackBytes));
  const std::int64_t ctas = ceil_div(p.shape.n, plan.n_tiles * kMmaColumns);
  const auto prefetch = SkinnyPrefetch::paced(plan, aligned, ctas, Hardware::of(queue));
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(
        plan.n_tiles == 1 ? skinny_kernel<T, 1, SkinnyParams> : skinny_kernel<T, 2, SkinnyParams>,
        skinny_launch(plan, ctas), queue, {p, aligned, prefetch});
  });
}

void linear_skinny(const LinearBatch& batch, const Queue& queue) {
  constexpr int kNTiles = 2, kRows = kNTiles * kMmaColumns;
  const LinearParams& p = batch.first;
  const std::int64_t row_bytes = p.shape.k * size_of(p.dtype());
  const SkinnyPlan plan =
      plan_skinny(batch.count * p.shape.n, p.shape.k, size_of(p.dtype()), Hardware::of(queue));
  const std::int64_t aligned = aligned_bytes(
      row_bytes, p.x.aligned_to(kPackBytes) && p.weight.aligned_to(kPackBytes) &&
                     batch.x_bytes % kPackBytes == 0 && batch.weight_bytes % kPackBytes == 0);
  // This much covers the launch latency. With no prefetch, a DSA decoding step takes 2 us longer.
  constexpr std::int64_t kLimitedBytes = 4096;
  const SkinnyPrefetch prefetch(plan,
                                batch.limits_prefetch ? std::min(aligned, kLimitedBytes) : aligned);
  const dim3 grid(ceil_div(p.shape.n, kRows), 1, batch.count);
  LaunchShape shape = skinny_launch(plan, grid);
  // A batch may run beside its predecessor, which it cannot do with another carveout.
  shape.carveout = cudaSharedmemCarveoutDefault;
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(skinny_kernel<T, kNTiles, LinearBatch>, shape, queue, {batch, aligned, prefetch});
  });
}

}  // namespace spotweld::gemm
