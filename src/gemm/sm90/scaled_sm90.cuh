// The FP8 mainloop of the Hopper matmul (kernel.cuh), for E4M3 operands with scales:
//
//   acc = sum over k-tiles of a_scale * b_scale * (a @ b^T)
//
// The FP8 tensor cores accumulate with only about 14 bits. So the WGMMAs of each k-tile, 128
// columns deep, start a fresh partial accumulator, which FFMAs then scale and add to the FP32
// accumulator. This is called promotion. While one consumer promotes, the other has the tensor
// cores, and in some tiles barriers keep them in that order. Promotion still adds to their time,
// which is the price of an error that does not grow with K. No FP8 tile is ping-pong, so nothing
// hides the epilogue, and a short K loses most.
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

  template <Tile kTile>
  __device__ __forceinline__ void operator()(OperandPipeline<kTile>& pipeline, const WorkTile& work,
                                             unsigned first_row, TileAcc<kTile>& acc,
                                             auto /*all_issued*/) const {
    // Column scales are read from the last stage after the loop, so that stage is released late.
    const bool keeps_last_stage = has_column_scales(load_scales.b);
    const int released_k_tiles = gpu::warp_uniform(pipeline.coord().k_tiles - keeps_last_stage);
    unsigned last_stage = 0;
    acc = {};
    if constexpr (kTile.transposed) {
      gpu::with_wgmma_width<kTile.min_width(), kTile.max_width()>(
          work.end_row - work.row, [&]<int kWidth> {
            last_stage = multiply_transposed<kWidth>(pipeline, first_row, released_k_tiles, acc);
          });
    } else {
      last_stage = multiply(pipeline, first_row, released_k_tiles, acc);
    }
    if (!keeps_last_stage) return;
    acc = acc * pipeline.template scales<StageScales<kTile>>(last_stage).column_factors();
    pipeline.consumer_release(last_stage);
  }

 private:
  /// The factors are loaded before the WGMMAs are issued, as they would otherwise queue behind
  /// those in smem. Both mainloops return the index of their last stage.
  template <int kWidth, Tile kTile>
  __device__ __forceinline__ static unsigned multiply_transposed(OperandPipeline<kTile>& pipeline,
                                                                 unsigned first_row,
                                                                 int released_k_tiles,
                                                                 TileAcc<kTile>& acc) {
    using Scales = StageScales<kTile>;
    static_assert(kTile.wgmmas == 1);
    float partial[kWidth / 2] = {};
    unsigned last_stage = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < pipeline.coord().k_tiles; ++k_tile) {
      const auto stage = pipeline.next_full_stage(first_row);
      const auto factors = pipeline.template scales<Scales>(stage.index).template factors<kWidth>();
      issue(partial, stage.a, stage.b);
      wait(partial);
      pipeline.consumer_release(stage.index, k_tile < released_k_tiles);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        acc.data[i] = fmaf(partial[i], Scales::factor_of(factors, i), acc[i]);
      }
      last_stage = stage.index;
    }
    return last_stage;
  }

  /// A k-tile's last partial is promoted at the start of the next iteration, so the first iteration
  /// promotes zeros. That work hides the wait for the stage, and in this form ptxas keeps partials
  /// and accumulators in different register banks.
  template <Tile kTile>
  __device__ __forceinline__ static unsigned multiply(OperandPipeline<kTile>& pipeline,
                                                      unsigned first_row, int released_k_tiles,
                                                      TileAcc<kTile>& acc) {
    using Scales = StageScales<kTile>;
    [[maybe_unused]] const unsigned consumer = first_row / kTile.consumer_rows();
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
    auto stage = pipeline.current_stage(first_row);
    unsigned last_stage = 0;
    unsigned full = 0;  // As a bool, this would be kept in a byte and not in a predicate.
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      if (!full) pipeline.consumer_wait();
      if constexpr (kLastColumn > 0) stage = pipeline.current_stage(first_row);
      const auto next_factors = pipeline.template scales<Scales>(stage.index).factors(row);
      promote(kLastColumn);
      factors = next_factors;
      if constexpr (kTile.takes_turns()) turn_of(consumer).sync();
      if constexpr (kLastColumn > 0) {
        issue(partial, stage.a, stage.b);
        wait(partial);
        promote(0);
      }
      issue(partial, stage.a, stage.b + kLastColumn * kTileKBytes);
      if constexpr (kTile.takes_turns()) turn_of(consumer ^ 1).arrive();
      last_stage = stage.index;
      pipeline.advance();
      // Testing the next stage while the WGMMAs run pays only if the tile is not in halves.
      if constexpr (kLastColumn == 0) {
        stage = pipeline.current_stage(first_row);
        gpu::fence_operand(stage.a, stage.b);
        full = pipeline.consumer_test_wait();
      }
      wait(partial);
      pipeline.consumer_release(last_stage, k_tile < released_k_tiles);
    }
    promote(kLastColumn);
    return last_stage;
  }

  /// Issues one k-tile's WGMMAs. The first of them overwrites `partial`.
  template <int N>
  __device__ __forceinline__ static void issue(float (&partial)[N], gpu::SmemDescriptor a,
                                               gpu::SmemDescriptor b) {
    gpu::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kTileKBytes; k += gpu::kWgmmaKBytes) {
      gpu::wgmma<__nv_fp8_e4m3, 2 * N>(partial, a + k, b + k, k > 0);
    }
    gpu::wgmma_commit();
  }

  template <int N>
  __device__ __forceinline__ static void wait(float (&partial)[N]) {
    gpu::wgmma_wait<0>();
    gpu::fence_operand(partial);
  }
};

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
