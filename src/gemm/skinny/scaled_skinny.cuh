// out = epilogue(a @ b^T) for up to 16 rows of E4M3 codes with scales, on any GPU. skinny.cuh
// describes the method.
//
// The codes are converted to float16, which is exact, for mma.sync. A chunk is two k-tiles of 128
// columns, and a row has one scale in each. A k-tile's FP32 partial accumulator is scaled and added
// to the total. Each lane loads one scale of each operand for a chunk, and shuffles pass it to the
// lanes that need it.
#pragma once

#include <cstdint>

#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/scaled_kernels.cuh"
#include "gemm/skinny/skinny.cuh"
#include "gpu/fp8_halves.cuh"
#include "gpu/sm90/cluster.cuh"

namespace spotweld::gemm {

template <class Output>
struct ScaledSkinnyParams {
  GemmShape shape;
  ScaledMatrix a, b;
  std::int64_t aligned_bytes;
  SkinnyPrefetch prefetch;
  Output output;
};

/// Constructing this runs one warp's mainloop: its chunks of K, for the 8 or 16 weight rows from
/// `first_column` on. Without kLower, x has at most 8 rows.
template <int kNTiles, bool kLower = true>
class ScaledWarpMainloop {
 public:
  float acc[kNTiles][4] = {};

  template <class Params>
  __device__ __forceinline__ ScaledWarpMainloop(const Params& p, std::int64_t first_column) {
    using namespace gpu;
    const auto [m, n, k] = p.shape;
    const LaneRows<std::uint8_t, kNTiles> rows(p.shape, p.a.codes, p.b.codes, first_column);
    const Row a_scales = p.a.scales_of(min(std::int64_t{lane_id() % 16}, m - 1));
    const Row b_scales = p.b.scales_of(min(first_column + lane_id() % 16, n - 1));
    const auto scale_column = [&](std::uint32_t chunk) {
      return min(chunk + lane_id() / 16 * kTileKBytes, static_cast<std::uint32_t>(p.shape.k - 1));
    };
    p.prefetch.wait(p.shape, p.b.codes, first_column);

    const std::uint32_t stride = warps_in_cta() * kSkinnyChunkBytes;
    std::uint32_t chunk = warp_id() * kSkinnyChunkBytes;
#pragma unroll 1
    for (; chunk < p.aligned_bytes; chunk += stride) {
      Slice<kNTiles> slices[kSlices];
#pragma unroll
      for (int i = 0; i < kSlices; ++i) slices[i] = rows.template aligned_slice<kLower>(chunk, i);
      const std::uint32_t a_code = p.a.scale_code(a_scales, scale_column(chunk));
      const std::uint32_t b_code = p.b.scale_code(b_scales, scale_column(chunk));
#pragma unroll
      for (int k_tile = 0; k_tile < 2; ++k_tile) {
        add_k_tile(k_tile, slices[2 * k_tile], slices[2 * k_tile + 1], p.a.scale_of(a_code),
                   p.b.scale_of(b_code));
      }
    }
    for (; chunk < k; chunk += stride) {
      const float a_scale = p.a.scale_of(p.a.scale_code(a_scales, scale_column(chunk)));
      const float b_scale = p.b.scale_of(p.b.scale_code(b_scales, scale_column(chunk)));
#pragma unroll 1
      for (int k_tile = 0; k_tile < 2 && chunk + k_tile * kTileKBytes < k; ++k_tile) {
        add_k_tile(k_tile, rows.any_slice(chunk, 2 * k_tile, k),
                   rows.any_slice(chunk, 2 * k_tile + 1, k), a_scale, b_scale);
      }
    }
  }

 private:
  __device__ __forceinline__ static void mma_slice(const Slice<kNTiles>& slice,
                                                   float (&partial)[kNTiles][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto halves = [i](const uint4& pack) { return gpu::e4m3_as_halves((&pack.x)[i]); };
      const uint2 upper = halves(slice.upper), lower = kLower ? halves(slice.lower) : uint2{};
#pragma unroll
      for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
        gpu::mma_halves(partial[n_tile], upper, lower, halves(slice.weights[n_tile]));
      }
    }
  }

  /// The scales are those that this lane loaded: of row `lane % 16`, in k-tile `lane / 16`.
  __device__ __forceinline__ void add_k_tile(int k_tile, const Slice<kNTiles>& first,
                                             const Slice<kNTiles>& second, float a_scale,
                                             float b_scale) {
    float partial[kNTiles][4] = {};
    mma_slice(first, partial);
    mma_slice(second, partial);
    const unsigned lane = gpu::lane_id();
    const auto scale_of_row = [k_tile](float scale, unsigned row) {
      return __shfl_sync(gpu::kFullMask, scale, 16 * k_tile + row);
    };
    const float upper = scale_of_row(a_scale, lane / 4),
                lower = kLower ? scale_of_row(a_scale, lane / 4 + 8) : 0;
#pragma unroll
    for (int i = 0; i < 2 * kNTiles; ++i) {
      const float column = scale_of_row(b_scale, i / 2 * 8 + lane % 4 * 2 + i % 2);
      acc[i / 2][i % 2] = fmaf(partial[i / 2][i % 2], upper * column, acc[i / 2][i % 2]);
      if constexpr (kLower)
        acc[i / 2][i % 2 + 2] =
            fmaf(partial[i / 2][i % 2 + 2], lower * column, acc[i / 2][i % 2 + 2]);
    }
  }
};

template <int kNTiles, class Output>
__global__ void __launch_bounds__(kSkinnyWarps* gpu::kWarpSize, 1)
    scaled_skinny_kernel(const __grid_constant__ ScaledSkinnyParams<Output> p) {
  const std::int64_t first_column = std::int64_t{blockIdx.x} * kNTiles * gpu::kMmaColumns;
  gpu::pdl_launch_dependents();
  p.prefetch.start(p.shape, p.a.codes, p.b.codes, first_column);
  const auto emit = [&](unsigned row, unsigned column, float total) {
    p.output({0, p.shape.m, p.shape.n}, row, first_column + column, Floats<1>{total});
  };
  // Converting 16 rows of x costs as much as converting the weight.
  if (p.shape.m <= 8) {
    reduce_warps(ScaledWarpMainloop<kNTiles, false>(p, first_column).acc, p.shape.m, emit);
  } else {
    reduce_warps(ScaledWarpMainloop<kNTiles>(p, first_column).acc, p.shape.m, emit);
  }
}

/// The kernel for a quantized output, which needs 128 columns of a row together for their amax. The
/// 8 CTAs of a cluster compute 16 columns each, and read each other's through distributed smem.
/// Without clusters, one CTA computes them all in a loop.
template <class Output>
__global__ void __launch_bounds__(kSkinnyWarps* gpu::kWarpSize, 1)
    wide_skinny_kernel(const __grid_constant__ ScaledSkinnyParams<Output> p) {
  constexpr int kWidth = Output::kWidth, kCtaColumns = 2 * gpu::kMmaColumns;
  using Staging = StagingTile<kWidth>;
  __shared__ float totals[kMaxSkinnyRows][kWidth];
  const std::int64_t first_column = std::int64_t{blockIdx.x} * kWidth;
  gpu::pdl_launch_dependents();
  p.prefetch.start(p.shape, p.a.codes, p.b.codes, first_column + blockIdx.y * kCtaColumns);
#pragma unroll 1
  for (unsigned offset = blockIdx.y * kCtaColumns; offset < kWidth;
       offset += gridDim.y * kCtaColumns) {
    reduce_warps(
        ScaledWarpMainloop<2>(p, first_column + offset).acc, p.shape.m,
        [&](unsigned row, unsigned column, float total) { totals[row][offset + column] = total; });
    gpu::cluster_sync();
  }

  for (int iteration = gpu::warp_id() * gridDim.y + blockIdx.y;
       iteration < Staging::template iterations<kWidth>(p.shape.m);
       iteration += gpu::warps_in_cta() * gridDim.y) {
    const auto at = Staging::template lane_coord<kWidth>(iteration);
    float& local = totals[min(at.row, static_cast<unsigned>(p.shape.m - 1))][at.column];
    const float* values =
        gridDim.y == 1 ? &local : &gpu::map_shared_rank(local, at.column / kCtaColumns);
    p.output({0, p.shape.m, p.shape.n}, at.row, first_column + at.column,
             Floats<8>::from([&](int i) { return values[i]; }));
  }
  if (gridDim.y > 1) gpu::cluster_sync();  // Other CTAs may still be reading `totals`.
}

template <class Output>
void scaled_skinny(const ScaledParams& p, const Output& output, const gpu::Queue& queue) {
  const SkinnyPlan plan = plan_skinny(p.shape.n, p.shape.k, 1, Hardware::of(queue));
  const std::int64_t aligned = aligned_bytes(
      p.shape.k, p.a.codes.aligned_to(gpu::kPackBytes) && p.b.codes.aligned_to(gpu::kPackBytes));
  ScaledSkinnyParams<Output> params{p.shape, p.a, p.b, aligned, {plan, aligned}, output};
  if constexpr (Output::kPlain) {
    const std::int64_t ctas = ceil_div(p.shape.n, plan.n_tiles * gpu::kMmaColumns);
    params.prefetch = SkinnyPrefetch::paced(plan, aligned, ctas, Hardware::of(queue));
    gpu::launch(
        plan.n_tiles == 1 ? scaled_skinny_kernel<1, Output> : scaled_skinny_kernel<2, Output>,
        skinny_launch(plan, ctas), queue, params);
  } else {
    constexpr int kClusterSize = Output::kWidth / (2 * gpu::kMmaColumns);
    const dim3 grid(ceil_div(p.shape.n, Output::kWidth),
                    queue.max_cluster_size() >= kClusterSize ? kClusterSize : 1);
    gpu::launch(wide_skinny_kernel<Output>, skinny_launch(plan, grid), queue, params);
  }
}

}  // namespace spotweld::gemm
