// An FP8 scheme laid over one call's grid of rows, and the entry points' checks of such a scheme.
#pragma once

#include <cstdint>

#include "core/check.hpp"
#include "core/fast_divmod.hpp"
#include "quant/formats/fp8.hpp"
#include "spotweld/quant.hpp"

namespace spotweld {

struct Fp8Blocks {
  DType dtype = DType::kFloat8E4M3;
  bool reciprocal = false;
  bool usual_format = false;  ///< See with_format().
  bool whole_tensor = false;  ///< One scale serves every row.
  bool whole_rows = false;    ///< A row has one scale.
  std::int64_t rows = 1;      ///< Of a block, along grid axis 0. It is 1 for the whole tensor.
  std::int64_t columns = 1;   ///< Of a block, and at most the width.
  FastDivmod by_columns;      ///< For compact grids.
  ScaleRule rule;

  Fp8Blocks() = default;
  /// For a valid scheme, and a tensor of this logical shape.
  Fp8Blocks(const Scheme& scheme, const Dims& shape);

  void round_maxima() {
    rule.rounds_maximum = true;
    usual_format = false;
  }

  /// Calls `run(*this)`. The presets' format gets a copy of that code with no branches on formats,
  /// which would be a tenth of a small batch's time.
  template <class Run>
  SPOTWELD_INLINE void with_format(Run run) const {
    if (!usual_format) return run(*this);
    Fp8Blocks usual = *this;
    usual.dtype = DType::kFloat8E4M3;
    usual.reciprocal = usual.rule.power_of_two = usual.rule.rounds_maximum = false;
    usual.rule.type = {DType::kFloat32};
    run(usual);
  }

  /// The scales of the blocks that a row passes through.
  template <class Int>
  SPOTWELD_INLINE Row scales_of(const Rows& scales, RowIndexOf<Int> index) const {
    if (rows > 1) index.along[0] /= static_cast<Int>(rows);
    return scales[index];
  }

  /// Whether the row is the first of those blocks, and so the one to write their scales.
  template <class Int>
  SPOTWELD_INLINE bool is_first(const RowIndexOf<Int>& index) const {
    if (whole_tensor) return (index.along[0] | index.along[1] | index.along[2]) == 0;
    return rows == 1 || index.along[0] % static_cast<Int>(rows) == 0;
  }
};

constexpr bool has_one_scale(const Scheme& scheme) {
  return scheme.block_rows == 0 && scheme.block_columns == 0;
}

/// Throws unless `scheme`, which is neither MXFP8 nor NVFP4, is a valid FP8 one.
void check_fp8_scheme(const Check& check, const Scheme& scheme);

Dims fp8_scale_shape(const Dims& shape, const Scheme& scheme);

void check_fp8_scale(const Argument& argument, const TensorView& scale, const Scheme& scheme,
                     const Dims& shape);

/// Validated scales as rows. A tensor's only scale, which may have any rank, becomes [1].
TensorView fp8_scale_rows(const TensorView& scale, const Scheme& scheme);

}  // namespace spotweld
