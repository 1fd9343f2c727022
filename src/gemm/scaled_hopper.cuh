// The Product of E4M3 operands and their scales, on the Hopper kernel.
//
// The FP8 tensor cores keep only about 14 bits of a sum. So they start afresh at each step of 128
// columns, and the step's sums are scaled and added up in FP32 registers. While one consumer does
// that, the tensor cores work for the other.
#pragma once

#include <cstdint>
#include <numeric>

#include "gemm/hopper_kernel.cuh"
#include "gemm/scaled_kernels.cuh"

namespace spotweld::gemm {

/// What the feeders make of any dtype and layout of scales.
template <Tile kTile>
struct alignas(16) StageScales {
  /// Columns of a tile that no edge of the weight's blocks ever divides.
  static constexpr int kSliceColumns = std::gcd(kTile.columns, kGroupColumns);
  static constexpr int kSlices = kTile.columns / kSliceColumns;

  float slices[8];
  float rows[kTile.rows];
  float columns[kTile.columns];  ///< Only in a tile's last stage, and only if scales_columns().
};

struct ScaledProduct {
  ScaledMatrix a, b;
  int last_row, last_column;

  template <Tile kTile>
  __device__ __forceinline__ void operator()(Pipeline<kTile>& pipeline, unsigned first_row,
                                             TileSums<kTile>& sums, auto /*last_started*/) const {
    using Scales = StageScales<kTile>;
    // The registers hold the sums and one part of a step.
    constexpr int kPartColumns = kTile.columns <= 192 ? kTile.columns : kTile.columns / 2;
    const unsigned row = first_row + gpu::this_warp() % 4 * gpu::kMmaRows + gpu::this_lane() / 4;
    const int released_steps = pipeline.seat().steps - scales_columns(b);
    sums = {};
    unsigned last_stage = 0;
#pragma unroll 1
    for (int step = 0; step < pipeline.seat().steps; ++step) {
      const auto stage = pipeline.acquire(first_row);
      const Scales& scales = pipeline.template scales<Scales>(stage.index);
#pragma unroll
      for (int first = 0; first < kTile.columns; first += kPartColumns) {
        float part[kPartColumns / 2];
        start<kPartColumns>(part, stage.x, stage.weight + first * kStepBytes);
        const auto factors = Floats<2 * kPartColumns / Scales::kSliceColumns>::from([&](int i) {
          return scales.rows[row + i % 2 * 8] *
                 scales.slices[first / Scales::kSliceColumns + i / 2];
        });
        gpu::wait_for_wgmmas<0>();
        gpu::settle(part);
        if (first + kPartColumns == kTile.columns && step < released_steps) {
          pipeline.release(stage.index);
        }
#pragma unroll
        for (int i = 0; i < kPartColumns / 2; ++i) {
          float& sum = sums.lane[first / 2 + i];
          sum = fmaf(part[i], factors[2 * i / Scales::kSliceColumns * 2 + i / 2 % 2], sum);
        }
      }
      last_stage = stage.index;
    }
    if (!scales_columns(b)) return;
    const float* mine =
        pipeline.template scales<Scales>(last_stage).columns + gpu::this_lane() % 4 * 2;
    sums = sums * sums.from([&](int i) {
      const float2 pair = *reinterpret_cast<const float2*>(mine + i / 4 * 8);
      return i % 2 ? pair.y : pair.x;
    });
    pipeline.release(last_stage);
  }

  /// A lane has every 32nd row, and one of the slices. Its loads are under way while it waits for
  /// the stage. Rows and columns past the operands repeat the last ones.
  template <Tile kTile>
  __device__ __forceinline__ void feed(Pipeline<kTile>& pipeline, unsigned feeder) const {
    using Scales = StageScales<kTile>;
    constexpr int kRowsEach = kTile.rows / gpu::kWarpSize;
    const int lane = gpu::this_lane();
    const int slice = min(lane, Scales::kSlices - 1);
    const Seat& seat = pipeline.seat();
    Schedule<kTile> jobs = pipeline.schedule();
    pipeline.advance(feeder);
    gpu::wait_for_predecessor();

    int step = feeder;
    Job job;
    for (unsigned position = blockIdx.x; jobs.find(position, job); position += gridDim.x) {
      if (job.expert < 0) continue;
      const auto weight_scales = [&](int column) {
        return b.scales_of(min(job.column + column, last_column), job.expert);
      };
#pragma unroll 1
      for (; step < seat.steps; step += kFeeders) {
        const std::uint32_t depth = (seat.first_step + step) * kStepBytes;
        std::uint32_t row_codes[kRowsEach];
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
          row_codes[i] = a.scale_code(a.scales_of(min(job.row + 32 * i + lane, last_row)), depth);
        }
        const std::uint32_t slice_code =
            b.scale_code(weight_scales(slice * Scales::kSliceColumns), depth);
        pipeline.feed([&](unsigned stage) {
          Scales& scales = pipeline.template scales<Scales>(stage);
#pragma unroll
          for (int i = 0; i < kRowsEach; ++i) scales.rows[32 * i + lane] = a.scale_of(row_codes[i]);
          if (lane == slice) scales.slices[slice] = scales_columns(b) ? 1 : b.scale_of(slice_code);
          if (!scales_columns(b) || step + 1 < seat.steps) return;
          std::uint32_t codes[kTile.columns / 32];
#pragma unroll
          for (int i = 0; i < kTile.columns / 32; ++i)
            codes[i] = b.scale_code(weight_scales(32 * i + lane), 0);
#pragma unroll
          for (int i = 0; i < kTile.columns / 32; ++i)
            scales.columns[32 * i + lane] = b.scale_of(codes[i]);
        });
      }
      step -= seat.steps;
    }
  }

 private:
  template <int kColumns>
  __device__ __forceinline__ static void start(float* part, gpu::SharedOperand x,
                                               gpu::SharedOperand weight) {
    gpu::begin_wgmmas();
#pragma unroll
    for (int depth = 0; depth < kStepBytes; depth += gpu::kWgmmaDepthBytes) {
      gpu::wgmma<__nv_fp8_e4m3, kColumns>(part, x + depth, weight + depth, depth > 0);
    }
    gpu::commit_wgmmas();
  }
};

template <class Output>
void scaled_hopper(const ScaledParams& p, const Output& output, const Tiling& tiling,
                   const gpu::Queue& queue) {
  const auto pipeline =
      PipelineParams::of(p.shape, p.a.codes, p.b.codes, tiling, p.groups, *experts_of(p));
  const ScaledProduct product{p.a, p.b, static_cast<int>(p.shape.m - 1),
                              static_cast<int>(p.shape.n - 1)};
  if constexpr (std::is_same_v<Output, UsualOutput>) {
    launch_hopper<kScaledCandidates>(p.shape, pipeline, product, output, tiling, queue);
  } else {
    launch_hopper<kWideCandidates>(p.shape, pipeline, product, output, tiling, queue);
  }
}

}  // namespace spotweld::gemm
