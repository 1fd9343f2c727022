// The Output that quantizes to FP8 in groups, to the bytes that quantize() makes of a plain one.
#pragma once

#include <cstdint>

#include "gemm/epilogue.cuh"
#include "gemm/scaled_params.hpp"
#include "quant/codes.cuh"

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

    float amax = 0;
#pragma unroll
    for (const float value : y.lane) amax = fmaxf(amax, fabsf(value));
    amax = gpu::lane_reduce(amax, kWidth / 8, [](float a, float b) { return fmaxf(a, b); });
    if (!inside) return;

    const ScaleRule& rule = quantization.rule;
    const std::uint32_t scale = rule.code_for(amax);
    if (column % kWidth == 0) rule.type.store(quantization.scales[row], column / kWidth, scale);
    y = gpu::divide(y, Divisor::of(rule.type.decode(scale)), quantization.reciprocal);
    const Row out = epilogue.out[row];
    gpu::PackCodes<Eight>::store(out, where, gpu::fp8_codes<Eight>(y, out.dtype));
  }

 private:
  __device__ __forceinline__ Floats<8> rounded(const Floats<8>& y) const {
    if (quantization.rounding == DType::kFloat32) return y;
    return as_half<EitherHalf>(quantization.rounding,
                               [&]<class T> { return Pack<T>::narrow(y).widen(); });
  }
};

}  // namespace spotweld::gemm
