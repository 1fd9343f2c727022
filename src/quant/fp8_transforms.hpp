// Element-wise transforms of the scales or the codes of an FP8 tensor. They initialize and copy
// scales, and implement to_e4m3fnuz.
//
// Each transform is a functor that both back ends call as `transform(index, column)` for every
// element of its `grid`.
#pragma once

#include <cstdint>
#include <optional>

#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "quant/formats/fp8_blocks.hpp"

namespace spotweld {

/// to = from * factor, or to = factor if `from` is absent.
struct SetScales {
  RowGrid grid = {};
  Rows from, to;
  ScaleType type;
  float factor = 1;

  SPOTWELD_INLINE void operator()(const RowIndex& index, std::int64_t column) const {
    const float scale = from ? type.decode(type.load(from[index], column)) * factor : factor;
    type.store(to[index], column, type.encode(scale));
  }
};

SPOTWELD_INLINE bool too_large_to_double(float scale) {
  return is_finite(scale) && !is_finite(2 * scale);
}

/// to = 2 * from, except that a scale which would overflow is copied unchanged.
struct DoubleScales {
  RowGrid grid = {};
  Rows from, to;
  ScaleType from_type, to_type;

  SPOTWELD_INLINE void operator()(const RowIndex& index, std::int64_t column) const {
    const float scale = from_type.decode(from_type.load(from[index], column));
    to_type.store(to[index], column,
                  to_type.encode(too_large_to_double(scale) ? scale : 2 * scale));
  }
};

/// Doubles the E4M3FNUZ codes of the blocks whose scale DoubleScales cannot double. A code may
/// saturate, but only if its value was beyond the range of FP32 already. The grid has one column
/// per block.
struct DoubleCodes {
  RowGrid grid = {};
  Rows scales, codes;
  Fp8Blocks fp8;
  std::int64_t width = 0;  ///< Codes in a row.

  SPOTWELD_INLINE void operator()(const RowIndex& index, std::int64_t block) const {
    const ScaleType type = fp8.rule.type;
    if (!too_large_to_double(type.decode(type.load(fp8.scales_of(scales, index), block)))) return;
    const Row row = codes[index];
    const std::int64_t first = block * fp8.columns;
    for (std::int64_t column = first; column < first + fp8.columns && column < width; ++column) {
      std::uint8_t& code = row.as<std::uint8_t>()[column * row.step];
      code = encode_e4m3fnuz(2 * decode_e4m3fnuz(code));
    }
  }
};

/// Converts E4M3FN codes to the E4M3FNUZ codes of half their values.
struct CodesToFnuz {
  RowGrid grid = {};
  Rows from, to;

  SPOTWELD_INLINE void operator()(const RowIndex& index, std::int64_t column) const {
    const Row source = from[index];
    const Row target = to[index];
    target.as<std::uint8_t>()[column * target.step] =
        e4m3fn_to_fnuz_x4(source.as<std::uint8_t>()[column * source.step]);
  }
};

/// These two functions run SetScales and CodesToFnuz. The tensors are validated and have at least
/// one dimension, and `from` has the shape of `to` or broadcasts to it.
void set_scales(const std::optional<TensorView>& from, float factor, ScaleType type,
                const TensorView& to, Stream stream);
void convert_codes_to_fnuz(const TensorView& from, const TensorView& to, Stream stream);

/// The second step of to_e4m3fnuz. `out` is validated and already holds the converted codes, as
/// bytes. This writes twice the scales of `q` to it, or doubles its codes where a scale cannot
/// double.
void double_values(const QuantizedView& q, const QuantizedView& out, Stream stream);

void transform_cuda(const SetScales& transform, const gpu::Queue& queue);
void transform_cuda(const DoubleScales& transform, const gpu::Queue& queue);
void transform_cuda(const DoubleCodes& transform, const gpu::Queue& queue);
void transform_cuda(const CodesToFnuz& transform, const gpu::Queue& queue);

}  // namespace spotweld
