// The FP8 mainloop of the Hopper matmul (kernel.cuh), for E4M3 operands with scales:
//
//   acc = sum over k-tiles of a_scale * b_scale * (a @ b^T)
//
// The FP8 tensor cores accumulate with only about 14 bits. So the WGMMAs of each k-tile, 128
// columns deep, start a fresh partial accumulator, which FFMAs then scale and add to the FP32
// accumulator. This is called promotion. While one consumer promotes, the other has the tensor
// cores. Promotion still adds to their time, which is the price of an error that does not grow
// with K. No FP8 tile is ping-pong, so nothing hides the epilogue, and a short K loses most.
//
// The register allocation is fragile. The loop loses a tenth of its speed to bank conflicts if the
// registers of a partial and of its accumulator are both even or both odd. No tool reports that, so
// read the FFMAs in the SASS after any change.
#pragma once

#include "gemm/scaled_kernels.cuh"
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/scale_loader.cuh"

namespace spotweld::gemm {

struct Fp8Mainloop {
  ScaleLoader load_scales;

  /// A k-tile's last partial is promoted at the start of the next iteration, so the first iteration
  /// promotes zeros. That work hides the wait for the stage, and in this form ptxas keeps partials
  /// and accumulators in different register banks.
  template <Tile kTile>
  __device__ __forceinline__ void operator()(OperandPipeline<kTile>& pipeline, unsigned first_row,
                                             TileAcc<kTile>& acc, auto /*all_issued*/) const {
    using Scales = StageScales<kTile>;
    // The registers must hold the accumulator and one partial, so the widest tile has two halves.
    constexpr int kWgmmaN = kTile.columns <= 192 ? kTile.columns : kTile.columns / 2;
    constexpr int kLastColumn = kTile.columns - kWgmmaN;
    float partial[kWgmmaN / 2] = {};
    typename Scales::Factors factors = {};
    const auto promote = [&](int column) {
#pragma unroll
      for (int i = 0; i < kWgmmaN / 2; ++i) {
        float& element = acc.data[column / 2 + i];
        element = fmaf(partial[i], Scales::factor_of(factors, column / 2 + i), element);
      }
    };

    const unsigned row =
        gpu::warp_uniform(first_row + gpu::warp_id() % 4 * gpu::kMmaRows) + gpu::lane_id() / 4;
    const int k_tiles = pipeline.coord().k_tiles;
    // Column scales are read from the last stage after the loop, so that stage is released late.
    const bool keeps_last_stage = has_column_scales(load_scales.b);
    const int released_k_tiles = gpu::warp_uniform(k_tiles - keeps_last_stage);
    auto stage = pipeline.current_stage(first_row);
    unsigned last_stage = 0;
    unsigned full = 0;  // As a bool, this would be kept in a byte and not in a predicate.
    acc = {};
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      if (!full) pipeline.consumer_wait();
      if constexpr (kLastColumn > 0) stage = pipeline.current_stage(first_row);
      const auto next_factors = pipeline.template scales<Scales>(stage.index).factors(row);
      promote(kLastColumn);
      factors = next_factors;
      if constexpr (kLastColumn > 0) {
        issue(partial, stage.x, stage.weight);
        wait(partial);
        promote(0);
      }
      issue(partial, stage.x, stage.weight + kLastColumn * kTileKBytes);
      last_stage = stage.index;
      pipeline.advance();
      // Testing the next stage while the WGMMAs run pays only if the tile is not in halves.
      if constexpr (kLastColumn == 0) {
        stage = pipeline.current_stage(first_row);
        gpu::fence_operand(stage.x, stage.weight);
        full = pipeline.consumer_test_wait();
      }
      wait(partial);
      pipeline.consumer_release(last_stage, k_tile < released_k_tiles);
    }
    promote(kLastColumn);
    if (!keeps_last_stage) return;
    acc = acc * pipeline.template scales<Scales>(last_stage).column_factors();
    pipeline.consumer_release(last_stage);
  }

 private:
  /// Issues one k-tile's WGMMAs. The first of them overwrites `partial`.
  template <int N>
  __device__ __forceinline__ static void issue(float (&partial)[N], gpu::SmemDescriptor x,
                                               gpu::SmemDescriptor weight) {
    gpu::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kTileKBytes; k += gpu::kWgmmaKBytes) {
      gpu::wgmma<__nv_fp8_e4m3, 2 * N>(partial, x + k, weight + k, k > 0);
    }
    gpu::wgmma_commit();
  }

  template <int N>
  __device__ __forceinline__ static void wait(float (&partial)[N]) {
    gpu::wgmma_wait<0>();
    gpu::fence_operand(partial);
  }
};

/// Grouped matmuls have kernels of their own, because the extra code changes how ptxas compiles the
/// dense ones. That cost some shapes 5%.
struct GroupedFp8Mainloop : Fp8Mainloop {
  GroupOptions group_options;
};

template <class Output>
void scaled_sm90(const ScaledParams& p, const Output& output, const Tiling& tiling,
                 const gpu::Queue& queue) {
  const auto pipeline =
      PipelineParams::of(p.shape, p.a.codes, p.b.codes, tiling, p.groups, *expert_layout(p));
  const Fp8Mainloop mainloop{ScaleLoader::of(p)};
  if constexpr (std::is_same_v<Output, DefaultOutput>) {
    if (p.groups) {
      return launch_sm90<kGroupedCandidates>(
          p.shape, pipeline, GroupedFp8Mainloop{mainloop, p.group_options}, output, tiling, queue);
    }
    launch_sm90<kScaledCandidates>(p.shape, pipeline, mainloop, output, tiling, queue);
  } else {
    launch_sm90<kWideCandidates>(p.shape, pipeline, mainloop, output, tiling, queue);
  }
}

}  // namespace spotweld::gemm
