// The Output that quantizes to FP8, with a dynamic scale for each group of 128 columns. It writes
// the same bytes that quantize() would make of a plain output.
#pragma once

#include <cstdint>

#include "gemm/epilogue/epilogue.cuh"
#include "gemm/scaled_params.hpp"
#include "quant/cuda/codes.cuh"

namespace spotweld::gemm {

struct Fp8GroupOutput {
  static constexpr int kWidth = kGroupColumns;
  static constexpr bool kPlain = false;
  static constexpr bool kHasFunctor = false;
  using Half = EitherHalf;

  EpilogueParams epilogue;
  GroupQuantization quantization;

  /// The whole warp must call this, because 16 lanes find each group's amax together.
  __device__ __forceinline__ void operator()(const Region& region, std::int64_t row,
                                             std::int64_t column, Floats<8> y) const {
    using PackOfEight = __half;  // Any type with eight values in a Pack would do.
    const bool inside = region.contains(row, column);
    const gpu::AnyPackCoord<PackOfEight> where(column, inside ? region.end_column : 0);
    if (inside)
      y = apply_epilogue(epilogue, row, Columns<EitherHalf, 8>(column, region.end_column), y);
    y = where.inside_or(rounded(y), 0);
    const ScaleRule& rule = quantization.rule;
    y = gpu::divide_by_block_scale(y, kWidth / 8, rule, quantization.reciprocal, [&](auto scale) {
      if (inside && column % kWidth == 0)
        rule.type.store(quantization.scales[row], column / kWidth, scale);
    });
    if (!inside) return;
    const Row out = epilogue.out[row];
    gpu::PackCodes<PackOfEight>::store(out, where, gpu::fp8_codes<PackOfEight>(y, out.dtype));
  }

  /// Rounds to the dtype that a plain output would have.
  template <int N>
  __device__ __forceinline__ Floats<N> rounded(const Floats<N>& y) const {
    if (quantization.rounding == DType::kFloat32) return y;
    return with_half_type<EitherHalf>(quantization.rounding, [&]<class T> {
      Floats<8> packs[N / 8];
#pragma unroll
      for (int i = 0; i < N / 8; ++i) packs[i] = Pack<T>::narrow(y.template part<8>(i)).widen();
      return Floats<N>::from([&](int i) { return packs[i / 8][i % 8]; });
    });
  }
};

}  // namespace spotweld::gemm
