// Steps on one part of an FP8 tensor that need no values: they rewrite its scales or its codes.
#pragma once

#include <cstdint>
#include <optional>

#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "quant/formats/fp8_blocks.hpp"

namespace spotweld {

/// to = from * factor, or the factor alone if `from` is absent.
struct ScaleRewrite {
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

/// to = 2 * from, or just `from` where that is too large to double.
struct ScaleDoubling {
  RowGrid grid = {};
  Rows from, to;
  ScaleType from_type, to_type;

  SPOTWELD_INLINE void operator()(const RowIndex& index, std::int64_t column) const {
    const float scale = from_type.decode(from_type.load(from[index], column));
    to_type.store(to[index], column,
                  to_type.encode(too_large_to_double(scale) ? scale : 2 * scale));
  }
};

/// Doubles the E4M3FNUZ codes under the scales that ScaleDoubling leaves. A code that saturates
/// stands for more than FP32 holds, before and after. The grid has a column for each block.
struct CodeDoubling {
  RowGrid grid = {};
  Rows scales, codes;
  Fp8Blocks fp8;
  std::int64_t width = 0;  ///< Of a row of codes.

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

/// to = halved_as_fnuz(from), for rows of bytes.
struct CodeRewrite {
  RowGrid grid = {};
  Rows from, to;

  SPOTWELD_INLINE void operator()(const RowIndex& index, std::int64_t column) const {
    const Row source = from[index];
    const Row target = to[index];
    target.as<std::uint8_t>()[column * target.step] =
        halved_as_fnuz(source.as<std::uint8_t>()[column * source.step]);
  }
};

/// The tensors are validated, and of one shape with at least one dimension.
void rewrite_scales(const std::optional<TensorView>& from, float factor, ScaleType type,
                    const TensorView& to, Stream stream);
void rewrite_codes(const TensorView& from, const TensorView& to, Stream stream);

/// Doubles the values of `out`, a validated E4M3FNUZ tensor whose codes are bytes, as they would be
/// under the scales of `q`. It writes all of its scales.
void double_values(const QuantizedView& q, const QuantizedView& out, Stream stream);

void rewrite_cuda(const ScaleRewrite& rewrite, const gpu::Queue& queue);
void rewrite_cuda(const ScaleDoubling& rewrite, const gpu::Queue& queue);
void rewrite_cuda(const CodeDoubling& rewrite, const gpu::Queue& queue);
void rewrite_cuda(const CodeRewrite& rewrite, const gpu::Queue& queue);

}  // namespace spotweld
