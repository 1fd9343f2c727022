// The Output that quantizes to FP8 in groups, to the bytes that quantize() makes of a plain one.
#pragma once

#include <cstdint>

#include "gemm/epilogue/epilogue.cuh"
#include "gemm/scaled_params.hpp"
#include "quant/cuda/codes.cuh"

namespace spotweld::gemm {

struct QuantizedGroups {
  static constexpr int kWidth = kGroupColumns;
  static constexpr bool kPlain = false;
  static constexpr bool kHasFunctor = false;
  using Half = EitherHalf;

  EpilogueParams epilogue;
  GroupQuantization quantization;

  /// The whole warp calls this together.
  __device__ __forceinline__ void operator()(const Region& region, std::int64_t row,
                                             std::int64_t column, Floats<8> y) const {
    using Eight = __half;  // Any type with that many values to a pack.
    const bool inside = region.contains(row, column);
    const gpu::AnyPack<Eight> where(column, inside ? region.end_column : 0);
    if (inside) y = apply(epilogue, row, Columns<EitherHalf, 8>(column, region.end_column), y);
    y = where.inside_or(rounded(y), 0);
    y = scaled(y, kWidth / 8, row, column, inside && column % kWidth == 0);
    if (!inside) return;
    const Row out = epilogue.out[row];
    gpu::PackCodes<Eight>::store(out, where, gpu::fp8_codes<Eight>(y, out.dtype));
  }

  template <int N>
  __device__ __forceinline__ Floats<N> rounded(const Floats<N>& y) const {
    if (quantization.rounding == DType::kFloat32) return y;
    return as_half<EitherHalf>(quantization.rounding, [&]<class T> {
      Floats<8> packs[N / 8];
#pragma unroll
      for (int i = 0; i < N / 8; ++i) packs[i] = Pack<T>::narrow(y.template part<8>(i)).widen();
      return Floats<N>::from([&](int i) { return packs[i / 8][i % 8]; });
    });
  }

  /// Divides by the scale of the group that so many neighbouring `lanes` hold. One stores that.
  template <int N>
  __device__ __forceinline__ Floats<N> scaled(const Floats<N>& y, int lanes, std::int64_t row,
                                              std::int64_t column, bool stores_scale) const {
    float amax = 0;
#pragma unroll
    for (const float value : y.data) amax = fmaxf(amax, fabsf(value));
    amax = gpu::lane_reduce(amax, lanes, [](float a, float b) { return fmaxf(a, b); });
    const ScaleRule& rule = quantization.rule;
    const std::uint32_t scale = rule.code_for(amax);
    if (stores_scale) rule.type.store(quantization.scales[row], column / kWidth, scale);
    return gpu::divide(y, Divisor::of(rule.type.decode(scale)), quantization.reciprocal);
  }
};

}  // namespace spotweld::gemm
