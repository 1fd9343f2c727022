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
  int columns;  ///< Of each CTA.
  std::int64_t aligned_bytes;
  SkinnyPrefetch prefetch;
};

__device__ constexpr bool overlaps_predecessor(const SkinnyParams&) { return false; }
__device__ bool overlaps_predecessor(const LinearBatch& batch) {
  return batch.overlaps_predecessor;
}

/// Runs one warp's chunks of K, and leaves its partials. x is the left operand of the MMAs.
template <class T, int kNTiles, int kMTiles, class Batch, class Matmul>
__device__ __forceinline__ void mainloop(const Params<Batch>& params, const Matmul& p,
                                         const SkinnyPart& part) {
  const LaneRows<T, kNTiles, kMTiles> rows(part, p.x, p.weight);
  // Without pdl_wait(), L1 may hold stale inputs, so a fence invalidates it. LinearBatch says when
  // a launch may put off its wait.
  if (overlaps_predecessor(params.batch)) {
    fence_acquire_gpu();
  } else {
    params.prefetch.wait(part.shape, p.weight, part.first_column);
  }

  float acc[kNTiles][4] = {};
  const auto add = [&](const Slice<kNTiles, kMTiles>& slice) {
#pragma unroll
    for (int i = 0; i < kNTiles; ++i) {
      mma_packs<T>(acc[i], slice.x[0], slice.x[kMTiles - 1], slice.weights[i]);
    }
  };
  const int stride = warps_in_cta() * kSkinnyChunkBytes;
  std::int64_t chunk = warp_id() * kSkinnyChunkBytes;
#pragma unroll 1
  for (; chunk < params.aligned_bytes; chunk += stride) {
    Slice<kNTiles, kMTiles> slices[kSlices];
#pragma unroll
    for (int i = 0; i < kSlices; ++i) slices[i] = rows.aligned_slice(chunk, i);
#pragma unroll
    for (const auto& slice : slices) add(slice);
  }
  for (; chunk < p.shape.k * std::int64_t{sizeof(T)}; chunk += stride) {
#pragma unroll 1
    for (int i = 0; i < kSlices; ++i) add(rows.any_slice(chunk, i, p.shape.k));
  }

#pragma unroll
  for (int i = 0; i < kNTiles * kMTiles; ++i) {
    const int n_tile = i / kMTiles, m_tile = i % kMTiles;
    float* row = partials_of(warp_id())[8 * m_tile + lane_id() / 4];
    *reinterpret_cast<float2*>(row + 8 * n_tile + lane_id() % 4 * 2) = {
        acc[n_tile][2 * m_tile], acc[n_tile][2 * m_tile + 1]};
  }
}

/// With one MMA tile, the launch bound is 24 warps although fewer run. That caps the registers of a
/// thread, so that the PDL successor fits on the SM too.
template <class T, int kNTiles, class Batch>
__global__ void __launch_bounds__((kNTiles == 1 ? 24 : kSkinnyWarps) * kWarpSize, 1)
    skinny_kernel(const __grid_constant__ Params<Batch> params) {
  const auto& p = batch_entry(params.batch, blockIdx.z);
  const SkinnyPart part(p.shape, std::int64_t{blockIdx.x} * params.columns, params.columns);
  pdl_launch_dependents();
  if (!overlaps_predecessor(params.batch)) {
    params.prefetch.start(part.shape, p.x, p.weight, part.first_column);
  }
  if (p.shape.m <= 8) {
    mainloop<T, kNTiles, 1>(params, p, part);
  } else {
    mainloop<T, kNTiles, 2>(params, p, part);
  }
  reduce_warps<kNTiles>(p.shape.m, [&](unsigned row, unsigned column, float total) {
    PlainOutput<T, decltype(p.x)>{p.epilogue}({0, p.shape.m, part.shape.n}, row,
                                              part.first_column + column, Floats<1>{total});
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
  const std::int64_t ctas = ceil_div(p.shape.n, plan.columns);
  const auto prefetch = SkinnyPrefetch::paced(plan, aligned, ctas, Hardware::of(queue));
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(
        plan.n_tiles() == 1 ? skinny_kernel<T, 1, SkinnyParams> : skinny_kernel<T, 2, SkinnyParams>,
        skinny_launch(plan, ctas), queue, {p, plan.columns, aligned, prefetch});
  });
}

void linear_skinny(const LinearBatch& batch, const Queue& queue) {
  const LinearParams& p = batch.first;
  const std::int64_t row_bytes = p.shape.k * size_of(p.dtype());
  SkinnyPlan plan =
      plan_skinny(batch.count * p.shape.n, p.shape.k, size_of(p.dtype()), Hardware::of(queue));
  plan.columns = SkinnyPlan::kMaxColumns;  // A CTA cannot span two matmuls, which are often narrow.
  const std::int64_t aligned = aligned_bytes(
      row_bytes, p.x.aligned_to(kPackBytes) && p.weight.aligned_to(kPackBytes) &&
                     batch.x_bytes % kPackBytes == 0 && batch.weight_bytes % kPackBytes == 0);
  // This much covers the launch latency. With no prefetch, a DSA decoding step takes 2 us longer.
  constexpr std::int64_t kLimitedBytes = 4096;
  const SkinnyPrefetch prefetch(plan,
                                batch.limits_prefetch ? std::min(aligned, kLimitedBytes) : aligned);
  const dim3 grid(ceil_div(p.shape.n, plan.columns), 1, batch.count);
  LaunchShape shape = skinny_launch(plan, grid);
  // A batch may run beside its predecessor, which it cannot do with another carveout.
  shape.carveout = cudaSharedmemCarveoutDefault;
  with_half_dtype(p.dtype(), [&]<class T> {
    launch(skinny_kernel<T, 2, LinearBatch>, shape, queue,
           {batch, plan.columns, aligned, prefetch});
  });
}

}  // namespace spotweld::gemm
