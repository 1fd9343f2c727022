// Quantizes a row to FP8 where Fp8Store cannot: in any format, group size and alignment.
//
// A few lanes take a span of the row that lies under one scale, and cut it into packs from its own
// start. They ask the kernel for the values, and for a long span's again once they have its scale.
#pragma once

#include <cstdint>

#include "quant/cuda/codes.cuh"
#include "quant/encoded.hpp"

namespace spotweld::gpu {

struct Fp8Spans {
  std::int64_t columns;
  bool by_team;  ///< The whole team takes the row, as one span.

  template <class T>
  SPOTWELD_INLINE static Fp8Spans of(const EncodedRows& out) {
    if (!out.fp8.whole_rows) return {out.fp8.columns, false};
    if (out.static_scale) return {kWarpSize * kPackSize<T>, false};
    return {out.fp8.columns, true};
  }

  /// For each span, unless the team has fewer.
  template <class T>
  SPOTWELD_INLINE int lanes() const {
    int lanes = 1;
    while (lanes < kWarpSize && lanes * kPackSize<T> < columns) lanes *= 2;
    return lanes;
  }
};

/// Every thread that works on the row calls this, with the number of its block among their
/// `blocks`. `pack_at(where)` gives any Pack<T> of the row, with zeros in the columns outside
/// `where`.
template <class T, class PackAt>
__device__ __forceinline__ void write_fp8_groups(const EncodedRows& out, const RowIndex& index,
                                                 std::int64_t width, unsigned block,
                                                 unsigned blocks, TeamReducer& team,
                                                 PackAt pack_at) {
  const Fp8Blocks& fp8 = out.fp8;
  const Fp8Spans spans = Fp8Spans::of<T>(out);
  const unsigned worker = block * blockDim.x + threadIdx.x;
  const unsigned workers = blocks * blockDim.x;
  const unsigned lanes = spans.by_team ? workers : min(spans.lanes<T>(), blockDim.x);
  const unsigned lane = worker % lanes;
  const Row data = out.data[index];
  const Row given = fp8.scales_of(out.static_scale, index);
  const Row scales = fp8.scales_of(out.scale, index);
  const bool writes_scales = lane == 0 && fp8.is_first(index);

  // All lanes make every round, as they shuffle. A span past the end has no packs.
#pragma unroll 1
  for (std::int64_t round = 0; round * spans.columns < width; round += workers / lanes) {
    const std::int64_t span = round + worker / lanes;
    const std::int64_t begin = span * spans.columns;
    const std::int64_t end = min(begin + spans.columns, width);
    const std::int64_t scale_at = fp8.whole_rows ? 0 : span;
    const std::int64_t first = begin + lane * kPackSize<T>;
    const auto for_each_pack = [&](auto run) {
#pragma unroll 1
      for (std::int64_t column = first; column < end; column += lanes * kPackSize<T>) {
        run(AnyPack<T>(column, end));
      }
    };

    std::uint32_t scale = 0;
    Pack<T> kept;
    if (!given) {
      float amax = 0;
      for_each_pack([&](const AnyPack<T>& where) {
        const Pack<T> pack = pack_at(where);
        if (where.column == first) kept = pack;
        amax = fmaxf(amax, pack.largest_magnitude());
      });
      amax = spans.by_team ? team.largest_magnitude(amax)
                           : lane_reduce(amax, lanes, [](float a, float b) { return fmaxf(a, b); });
      scale = fp8.rule.code_for(amax);
    } else if (begin < width) {
      scale = fp8.rule.type.load(given, scale_at);
    }
    if (writes_scales && begin < width && scale_at == span)
      fp8.rule.type.store(scales, span, scale);

    const Divisor divisor = Divisor::of(fp8.rule.type.decode(scale));
    for_each_pack([&](const AnyPack<T>& where) {
      const Pack<T> pack = !given && where.column == first ? kept : pack_at(where);
      const Values<T> scaled = divide(pack.widen(), divisor, fp8.reciprocal);
      PackCodes<T>::store(data, where, fp8_codes<T, true>(scaled, fp8.dtype));
    });
  }
}

}  // namespace spotweld::gpu
