// The mainloop of a gated matmul on Hopper, which follows another with activation(gate) * up.
#pragma once

#include "gemm/sm90/output.cuh"

namespace spotweld::gemm {

/// Each thread holds both factors of its outputs. They are first rounded to 16 bits, as the output
/// of a plain matmul would be. T is the type of `dtype`, or EitherHalf.
template <class Mainloop, class T>
struct GatedMainloop : Mainloop {
  Activation activation;
  DType dtype;

  template <Tile kTile>
  __device__ __forceinline__ void operator()(OperandPipeline<kTile>& pipeline, const WorkTile& work,
                                             unsigned first_row, TileAcc<kTile.output()>& out,
                                             auto all_issued) const {
    TileAcc<kTile> acc;
    Mainloop::operator()(pipeline, work, first_row, acc, all_issued);
    with_half_type<T>(dtype, [&]<class Half> {
      // A branch for each pack would keep their activations from overlapping.
      if (activation == Activation::kSilu) return gate<Half>(Activation::kSilu, acc, out);
      gate<Half>(activation == Activation::kGelu ? Activation::kGelu : Activation::kTanhGelu, acc,
                 out);
    });
  }

 private:
  template <class Half, int N>
  __device__ __forceinline__ static void gate(Activation activation, const Floats<2 * N>& acc,
                                              Floats<N>& out) {
    constexpr int kSize = gpu::kPackSize<Half>, kPacks = N / kSize;
    const auto rounded = [&](int pack) {
      return Pack<Half>::narrow(acc.template part<kSize>(pack)).widen();
    };
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const auto y = activate(activation, rounded(pack)) * rounded(kPacks + pack);
#pragma unroll
      for (int i = 0; i < kSize; ++i) out.data[pack * kSize + i] = y[i];
    }
  }
};

}  // namespace spotweld::gemm
