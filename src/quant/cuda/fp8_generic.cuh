// The generic FP8 path, for any FP8 dtype, group size and alignment that Fp8Store does not handle.
//
// The row is cut into spans, each of which lies under one scale. A span is shared by up to a warp
// of lanes, or by the whole team if it is a row with a dynamic scale. Packs are counted from the
// start of the span, so none straddles two scales.
//
// The kernel supplies the values through a callback. With dynamic scales there are two passes, one
// for the amax and one for the codes. A lane keeps its first pack between them, and asks for any
// others again.
#pragma once

#include <cstdint>

#include "quant/cuda/codes.cuh"
#include "quant/encoded_rows.hpp"

namespace spotweld::gpu {

/// How a row is cut into spans.
struct Fp8Spans {
  std::int64_t columns;  ///< The width of a span.
  bool by_team;          ///< The row is a single span, which the whole team shares.

  template <class T>
  SPOTWELD_INLINE static Fp8Spans of(const EncodedRows& out) {
    if (!out.fp8.per_row) return {out.fp8.columns, false};
    if (out.static_scale) return {kWarpSize * kPackSize<T>, false};
    return {out.fp8.columns, true};
  }

  /// The number of lanes that share a span, unless the CTA has fewer per row.
  template <class T>
  SPOTWELD_INLINE int lanes() const {
    int lanes = 1;
    while (lanes < kWarpSize && lanes * kPackSize<T> < columns) lanes *= 2;
    return lanes;
  }
};

/// Quantizes one row. All threads of the `ctas` CTAs that work on the row must call this, and `cta`
/// is the caller's index among those. `pack_at(where)` returns the Pack<T> at any position of the
/// row, with zeros in the columns that `where` does not cover.
template <class T, class PackAt>
__device__ __forceinline__ void write_fp8_generic(const EncodedRows& out, const RowIndex& index,
                                                  std::int64_t width, unsigned cta, unsigned ctas,
                                                  TeamReducer& team, PackAt pack_at) {
  const Fp8Blocks& fp8 = out.fp8;
  const Fp8Spans spans = Fp8Spans::of<T>(out);
  const unsigned worker = cta * blockDim.x + threadIdx.x;
  const unsigned workers = ctas * blockDim.x;
  const unsigned lanes = spans.by_team ? workers : min(spans.lanes<T>(), blockDim.x);
  const unsigned lane = worker % lanes;
  const Row data = out.data[index];
  const Row static_scales = fp8.scales_of(out.static_scale, index);
  const Row scales = fp8.scales_of(out.scale, index);
  const bool writes_scales = lane == 0 && fp8.in_first_row_of_block(index);

  // Every lane runs every iteration, because the amax is reduced with shuffles. A span past the end
  // of the row simply has no packs.
#pragma unroll 1
  for (std::int64_t first_span = 0; first_span * spans.columns < width;
       first_span += workers / lanes) {
    const std::int64_t span = first_span + worker / lanes;
    const std::int64_t begin = span * spans.columns;
    const std::int64_t end = min(begin + spans.columns, width);
    const std::int64_t scale_index = fp8.per_row ? 0 : span;
    const std::int64_t first = begin + lane * kPackSize<T>;
    const auto for_each_pack = [&](auto run) {
#pragma unroll 1
      for (std::int64_t column = first; column < end; column += lanes * kPackSize<T>) {
        run(AnyPackCoord<T>(column, end));
      }
    };

    std::uint32_t scale = 0;
    Pack<T> first_pack;
    if (!static_scales) {
      float amax = 0;
      for_each_pack([&](const AnyPackCoord<T>& where) {
        const Pack<T> pack = pack_at(where);
        if (where.column == first) first_pack = pack;
        amax = fmaxf(amax, pack.amax());
      });
      amax = spans.by_team ? team.amax(amax) : lane_max(amax, lanes);
      scale = fp8.rule.code_for(amax);
    } else if (begin < width) {
      scale = fp8.rule.type.load(static_scales, scale_index);
    }
    if (writes_scales && begin < width && scale_index == span) {
      fp8.rule.type.store(scales, span, scale);
    }

    const Divisor divisor = Divisor::of(fp8.rule.type.decode(scale));
    for_each_pack([&](const AnyPackCoord<T>& where) {
      const Pack<T> pack = !static_scales && where.column == first ? first_pack : pack_at(where);
      const Values<T> scaled = divide(pack.widen(), divisor, fp8.reciprocal);
      PackCodes<T>::store(data, where, fp8_codes<T, true>(scaled, fp8.dtype));
    });
  }
}

}  // namespace spotweld::gpu
