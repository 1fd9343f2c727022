// The Mainloop of E4M3 operands and their scales, on the Hopper kernel.
//
// The FP8 tensor cores keep only about 14 bits of a sum. So they start afresh at each step of 128
// columns, and the step's sums are scaled and added up in FP32 registers. While one consumer does
// that, the tensor cores work for another.
#pragma once

#include "gemm/scaled_kernels.cuh"
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/scale_loader.cuh"

namespace spotweld::gemm {

struct ScaledProduct {
  ScaleFeed feed;

  /// A step's last part is added up at the start of the next step. That work then hides the wait
  /// for the stage, and the assembler keeps the parts and the sums in different register banks.
  template <Tile kTile>
  __device__ __forceinline__ void operator()(Pipeline<kTile>& pipeline, unsigned first_row,
                                             TileSums<kTile>& sums, auto /*last_started*/) const {
    using Scales = StageScales<kTile>;
    // The registers hold the sums and one part.
    constexpr int kWidth = kTile.columns <= 192 ? kTile.columns : kTile.columns / 2;
    constexpr int kLast = kTile.columns - kWidth;
    float part[kWidth / 2] = {};
    typename Scales::Factors factors = {};
    const auto add_part = [&](int column) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        float& sum = sums.data[column / 2 + i];
        sum = fmaf(part[i], Scales::factor_of(factors, column / 2 + i), sum);
      }
    };

    const unsigned row =
        gpu::pinned(first_row + gpu::warp_id() % 4 * gpu::kMmaRows) + gpu::lane_id() / 4;
    const int steps = pipeline.seat().steps;
    const bool keeps_last_stage = scales_columns(feed.b);
    const int released_steps = gpu::pinned(steps - keeps_last_stage);
    auto stage = pipeline.peek(first_row);
    unsigned last_stage = 0;
    unsigned full = 0;  // A bool would be kept in a byte, and not in a predicate.
    sums = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (!full) pipeline.wait_until_full();
      if constexpr (kLast > 0) stage = pipeline.peek(first_row);
      const auto next_factors = pipeline.template scales<Scales>(stage.index).factors(row);
      add_part(kLast);
      factors = next_factors;
      if constexpr (kLast > 0) {
        start(part, stage.x, stage.weight);
        finish(part);
        add_part(0);
      }
      start(part, stage.x, stage.weight + kLast * kStepBytes);
      last_stage = stage.index;
      pipeline.advance();
      if constexpr (kLast == 0) {  // With one part, it pays to look ahead while that runs.
        stage = pipeline.peek(first_row);
        gpu::fence_operand(stage.x, stage.weight);
        full = pipeline.is_full();
      }
      finish(part);
      pipeline.release(last_stage, step < released_steps);
    }
    add_part(kLast);
    if (!keeps_last_stage) return;
    sums = sums * pipeline.template scales<Scales>(last_stage).column_factors();
    pipeline.release(last_stage);
  }

 private:
  template <int N>
  __device__ __forceinline__ static void start(float (&part)[N], gpu::SmemDescriptor x,
                                               gpu::SmemDescriptor weight) {
    gpu::wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < kStepBytes; depth += gpu::kWgmmaDepthBytes) {
      gpu::wgmma<__nv_fp8_e4m3, 2 * N>(part, x + depth, weight + depth, depth > 0);
    }
    gpu::wgmma_commit();
  }

  template <int N>
  __device__ __forceinline__ static void finish(float (&part)[N]) {
    gpu::wgmma_wait<0>();
    gpu::fence_operand(part);
  }
};

/// Grouped calls have kernels of their own, as any more code in the dense ones upsets the
/// assembler's choices. That cost some shapes 5%.
struct GroupedProduct : ScaledProduct {
  GroupRest rest;
};

template <class Output>
void scaled_sm90(const ScaledParams& p, const Output& output, const Tiling& tiling,
                 const gpu::Queue& queue) {
  const auto pipeline =
      PipelineParams::of(p.shape, p.a.codes, p.b.codes, tiling, p.groups, *experts_of(p));
  const ScaledProduct product{ScaleFeed::of(p)};
  if constexpr (std::is_same_v<Output, UsualOutput>) {
    if (p.groups) {
      return launch_hopper<kGroupedCandidates>(p.shape, pipeline, GroupedProduct{product, p.rest},
                                               output, tiling, queue);
    }
    launch_hopper<kScaledCandidates>(p.shape, pipeline, product, output, tiling, queue);
  } else {
    launch_hopper<kWideCandidates>(p.shape, pipeline, product, output, tiling, queue);
  }
}

}  // namespace spotweld::gemm
