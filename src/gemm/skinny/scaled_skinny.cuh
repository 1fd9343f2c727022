// The quantized matmul for up to 16 rows of E4M3 codes. skinny.cuh has the plan.
//
// A span is two steps of 128 columns, each under one scale of every row. A lane loads one of those
// scales for each operand, and hands it to the lanes whose sums need it.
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
  Streaming streaming;
  Output output;
};

/// A warp's products of the 8 or 16 weight rows from `first`, over its spans of K.
template <int kGroups>
class ScaledSpans {
 public:
  float sums[kGroups][4] = {};

  template <class Params>
  __device__ __forceinline__ ScaledSpans(const Params& p, std::int64_t first) {
    using namespace gpu;
    const auto [m, n, k] = p.shape;
    const LaneRows<std::uint8_t, kGroups> rows(p.shape, p.a.codes, p.b.codes, first);
    const Row a_scales = p.a.scales_of(min(std::int64_t{lane_id() % 16}, m - 1));
    const Row b_scales = p.b.scales_of(min(first + lane_id() % 16, n - 1));
    const auto depth_of = [&](std::uint32_t span) {
      return min(span + lane_id() / 16 * kStepBytes, static_cast<std::uint32_t>(p.shape.k - 1));
    };
    pdl_wait();

    const std::uint32_t stride = warps_in_block() * kSpanBytes;
    std::uint32_t span = warp_id() * kSpanBytes;
#pragma unroll 1
    for (; span < p.streaming.packed_bytes; span += stride) {
      Slice<kGroups> slices[kSlices];
#pragma unroll
      for (int i = 0; i < kSlices; ++i) slices[i] = rows.packed_slice(span, i);
      const std::uint32_t a_code = p.a.scale_code(a_scales, depth_of(span));
      const std::uint32_t b_code = p.b.scale_code(b_scales, depth_of(span));
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        add_step(step, slices[2 * step], slices[2 * step + 1], p.a.scale_of(a_code),
                 p.b.scale_of(b_code));
      }
    }
    for (; span < k; span += stride) {
      const float a_scale = p.a.scale_of(p.a.scale_code(a_scales, depth_of(span)));
      const float b_scale = p.b.scale_of(p.b.scale_code(b_scales, depth_of(span)));
#pragma unroll 1
      for (int step = 0; step < 2 && span + step * kStepBytes < k; ++step) {
        add_step(step, rows.any_slice(span, 2 * step, k), rows.any_slice(span, 2 * step + 1, k),
                 a_scale, b_scale);
      }
    }
  }

 private:
  __device__ __forceinline__ static void add(const Slice<kGroups>& slice,
                                             float (&part)[kGroups][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto halves = [i](const uint4& pack) { return gpu::e4m3_as_halves((&pack.x)[i]); };
      const uint2 upper = halves(slice.upper), lower = halves(slice.lower);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        gpu::mma_halves(part[group], upper, lower, halves(slice.weights[group]));
      }
    }
  }

  /// The scales are this lane's, of row `lane % 16` in step `lane / 16`.
  __device__ __forceinline__ void add_step(int step, const Slice<kGroups>& first,
                                           const Slice<kGroups>& second, float a_scale,
                                           float b_scale) {
    float part[kGroups][4] = {};
    add(first, part);
    add(second, part);
    const unsigned lane = gpu::lane_id();
    const auto of_row = [step](float scale, unsigned row) {
      return __shfl_sync(gpu::kFullMask, scale, 16 * step + row);
    };
    const float upper = of_row(a_scale, lane / 4), lower = of_row(a_scale, lane / 4 + 8);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const float column = of_row(b_scale, i / 2 * 8 + lane % 4 * 2 + i % 2);
      sums[i / 2][i % 2] = fmaf(part[i / 2][i % 2], upper * column, sums[i / 2][i % 2]);
      sums[i / 2][i % 2 + 2] = fmaf(part[i / 2][i % 2 + 2], lower * column, sums[i / 2][i % 2 + 2]);
    }
  }
};

template <int kGroups, class Output>
__global__ void __launch_bounds__(kSkinnyWarps* gpu::kWarpSize, 1)
    scaled_skinny_kernel(const __grid_constant__ ScaledSkinnyParams<Output> p) {
  const std::int64_t first = std::int64_t{blockIdx.x} * kGroups * gpu::kMmaColumns;
  gpu::pdl_launch_dependents();
  p.streaming.prefetch(p.shape, p.a.codes, p.b.codes, first);
  add_warps(ScaledSpans<kGroups>(p, first).sums, p.shape.m,
            [&](unsigned row, unsigned column, float total) {
              p.output({0, p.shape.m, p.shape.n}, row, first + column, Floats<1>{total});
            });
}

/// For an output that takes 128 columns together. The blocks of a cluster have 16 of them at a
/// time.
template <class Output>
__global__ void __launch_bounds__(kSkinnyWarps* gpu::kWarpSize, 1)
    wide_skinny_kernel(const __grid_constant__ ScaledSkinnyParams<Output> p) {
  constexpr int kWidth = Output::kWidth, kAtOnce = 2 * gpu::kMmaColumns;
  using Reading = StagingTile<kWidth>;
  __shared__ float totals[kMaxSkinnyRows][kWidth];
  const std::int64_t start = std::int64_t{blockIdx.x} * kWidth;
  gpu::pdl_launch_dependents();
  p.streaming.prefetch(p.shape, p.a.codes, p.b.codes, start + blockIdx.y * kAtOnce);
#pragma unroll 1
  for (unsigned first = blockIdx.y * kAtOnce; first < kWidth; first += gridDim.y * kAtOnce) {
    add_warps(
        ScaledSpans<2>(p, start + first).sums, p.shape.m,
        [&](unsigned row, unsigned column, float total) { totals[row][first + column] = total; });
    gpu::cluster_sync();
  }

  for (int turn = gpu::warp_id() * gridDim.y + blockIdx.y;
       turn < Reading::template turns<kWidth>(p.shape.m);
       turn += gpu::warps_in_block() * gridDim.y) {
    const auto spot = Reading::template spot<kWidth>(turn);
    float& mine = totals[min(spot.row, static_cast<unsigned>(p.shape.m - 1))][spot.column];
    const float* eight =
        gridDim.y == 1 ? &mine : &gpu::map_shared_rank(mine, spot.column / kAtOnce);
    p.output({0, p.shape.m, p.shape.n}, spot.row, start + spot.column,
             Floats<8>::from([&](int i) { return eight[i]; }));
  }
  if (gridDim.y > 1) gpu::cluster_sync();  // Other blocks may still read this one's totals.
}

template <class Output>
void scaled_skinny(const ScaledParams& p, const Output& output, const gpu::Queue& queue) {
  const SkinnyPlan plan = plan_skinny(p.shape.n, p.shape.k, 1, queue.sm_count());
  const bool aligned =
      p.a.codes.aligned_to(gpu::kPackBytes) && p.b.codes.aligned_to(gpu::kPackBytes);
  const ScaledSkinnyParams<Output> params{p.shape, p.a, p.b, {plan, p.shape.k, aligned}, output};
  if constexpr (Output::kPlain) {
    gpu::launch(
        plan.groups == 1 ? scaled_skinny_kernel<1, Output> : scaled_skinny_kernel<2, Output>,
        skinny_launch(plan, ceil_div(p.shape.n, plan.groups * gpu::kMmaColumns)), queue, params);
  } else {
    constexpr int kBlocks = Output::kWidth / (2 * gpu::kMmaColumns);
    const dim3 grid(ceil_div(p.shape.n, Output::kWidth),
                    queue.cluster_blocks() >= kBlocks ? kBlocks : 1);
    gpu::launch(wide_skinny_kernel<Output>, skinny_launch(plan, grid), queue, params);
  }
}

}  // namespace spotweld::gemm
