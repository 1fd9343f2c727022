// The 16-bit mainloop of the Hopper matmul (kernel.cuh): out = epilogue(x @ weight^T).
//
// The tensor cores accumulate all of K in FP32, and the epilogue rounds once. A matmul with N up to
// about 1536 has too few tiles to fill an H100 well, and is where this kernel does worst.
#include "gemm/linear_kernels.hpp"
#include "gemm/sm90/kernel.cuh"

namespace spotweld::gemm {
namespace {

using namespace gpu;

/// Issues each k-tile's WGMMAs before it waits for those of the k-tile before, so that the tensor
/// cores always have work queued. A stage is therefore released one iteration late.
template <class T>
struct HalfMainloop {
  template <Tile kTile>
  __device__ __forceinline__ void operator()(OperandPipeline<kTile>& pipeline, unsigned first_row,
                                             TileAcc<kTile>& acc, auto all_issued) const {
    unsigned previous_stage = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < pipeline.coord().k_tiles; ++k_tile) {
      const auto stage = pipeline.next_full_stage(first_row);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kTileKBytes; k += kWgmmaKBytes) {
#pragma unroll
        for (int i = 0; i < kTile.consumer_rows() / kWgmmaRows; ++i) {
          wgmma<T, kTile.columns>(acc.data + i * kTile.columns / 2,
                                  stage.x + (i * kWgmmaRows * kTileKBytes + k), stage.weight + k,
                                  k_tile > 0 || k > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) pipeline.consumer_release(previous_stage);
      previous_stage = stage.index;
    }
    all_issued();
    wgmma_wait<0>();
    fence_operand(acc.data);
    pipeline.consumer_release(previous_stage);
  }
};

/// Follows the mainloop with activation(gate) * up. Each thread holds both factors of its outputs.
/// They are first rounded to T, as the output of a plain matmul would be.
template <class T>
struct GatedMainloop {
  Activation activation;

  template <Tile kTile>
  __device__ __forceinline__ void operator()(OperandPipeline<kTile>& pipeline, unsigned first_row,
                                             TileAcc<kTile.output()>& out, auto all_issued) const {
    constexpr int kPacksInHalf = kTile.columns / 4 / kPackSize<T>;
    TileAcc<kTile> acc = {};  // The zeros tell the compiler that it is dead between tiles.
    HalfMainloop<T>()(pipeline, first_row, acc, all_issued);
    const auto rounded = [&](int pack) {
      return Pack<T>::narrow(acc.template part<kPackSize<T>>(pack)).widen();
    };
#pragma unroll
    for (int pack = 0; pack < sizeof out / sizeof(Values<T>); ++pack) {
      const int gate = pack + pack / kPacksInHalf * kPacksInHalf;
      const Values<T> y = activate(activation, rounded(gate)) * rounded(gate + kPacksInHalf);
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) out.data[pack * kPackSize<T> + i] = y[i];
    }
  }
};

}  // namespace

bool suits_sm90(const LinearParams& p) {
  return suits_tma(p.x, p.shape.m, p.shape.k) && suits_tma(p.weight, p.shape.n, p.shape.k);
}

void linear_sm90(const LinearParams& p, const Tiling& tiling, const Queue& queue) {
  const auto pipeline = PipelineParams::of(p.shape, p.x, p.weight, tiling);
  with_half_dtype(p.dtype(), [&]<class T> {
    launch_sm90<kCandidates>(p.shape, pipeline, HalfMainloop<T>(), PlainOutput<T>{p.epilogue},
                             tiling, queue);
  });
}

void gated_linear_sm90(const LinearParams& p, Activation activation, const Tiling& tiling,
                       const Queue& queue) {
  const GemmShape shape{p.shape.m, p.shape.n / 2, p.shape.k};
  const ExpertLayout halves{2, static_cast<int>(shape.n)};
  const auto pipeline = PipelineParams::of(shape, p.x, p.weight, tiling, {}, halves);
  with_half_dtype(p.dtype(), [&]<class T> {
    launch_sm90<kGatedCandidates>(shape, pipeline, GatedMainloop<T>{activation},
                                  PlainOutput<T>{p.epilogue}, tiling, queue);
  });
}

}  // namespace spotweld::gemm
