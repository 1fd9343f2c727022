// Steps on one part of an FP8 tensor that need no values: they rewrite its scales or its codes.
#pragma once

#include <cstdint>
#include <optional>

#include "core/rows.hpp"
#include "gpu/queue.hpp"
#include "quant/fp8_format.hpp"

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

void rewrite_cuda(const ScaleRewrite& rewrite, const gpu::Queue& queue);
void rewrite_cuda(const CodeRewrite& rewrite, const gpu::Queue& queue);

}  // namespace spotweld
