// Maps the rows and columns of a tensor to the blocks of an FP8 scheme, and validates such schemes.
// fp8.hpp has the arithmetic.
#pragma once

#include <cstdint>

#include "core/check.hpp"
#include "core/fast_divmod.hpp"
#include "quant/formats/fp8.hpp"
#include "spotweld/quant.hpp"

namespace spotweld {

/// An FP8 scheme resolved against one tensor's shape, in the form that kernels use.
struct Fp8Blocks {
  DType dtype = DType::kFloat8E4M3;
  bool reciprocal = false;      ///< Multiply by 1 / scale instead of dividing.
  bool default_format = false;  ///< E4M3FN codes, plain FP32 scales and a true division.
  bool per_tensor = false;      ///< The tensor has a single scale.
  bool per_row = false;         ///< A block is as wide as the row.
  std::int64_t rows = 1;        ///< Block height, along grid axis 0. It is 1 if `per_tensor`.
  std::int64_t columns = 1;     ///< Block width, clipped to the width of the row.
  FastDivmod columns_divmod;    ///< Divides by `columns`. Valid only for compact grids.
  ScaleRule rule;

  Fp8Blocks() = default;
  /// `scheme` must be valid. `shape` is the tensor's logical shape.
  Fp8Blocks(const Scheme& scheme, const Dims& shape);

  /// Turns on ScaleRule::rounds_amax.
  void round_amax() {
    rule.rounds_amax = true;
    default_format = false;
  }

  /// A copy in which everything that the default format implies is a constant.
  SPOTWELD_INLINE Fp8Blocks assume_default_format() const {
    Fp8Blocks constant = *this;
    constant.default_format = true;
    constant.dtype = DType::kFloat8E4M3;
    constant.reciprocal = constant.rule.power_of_two = constant.rule.rounds_amax = false;
    constant.rule.type = {DType::kFloat32};
    return constant;
  }

  /// Calls `run(*this)`. For the default format, `run` is inlined a second time with the format as
  /// constants, because branching on it would take a tenth of a small batch's time.
  template <class Run>
  SPOTWELD_INLINE void with_format(Run run) const {
    if (!default_format) return run(*this);
    run(assume_default_format());
  }

  /// The row of scales that applies to the data row at `index`.
  template <class Int>
  SPOTWELD_INLINE Row scales_of(const Rows& scales, RowIndexOf<Int> index) const {
    if (rows > 1) index.along[0] /= static_cast<Int>(rows);
    return scales[index];
  }

  /// True for the top row of a block, which is the row that writes the block's scale.
  template <class Int>
  SPOTWELD_INLINE bool in_first_row_of_block(const RowIndexOf<Int>& index) const {
    if (per_tensor) return (index.along[0] | index.along[1] | index.along[2]) == 0;
    return rows == 1 || index.along[0] % static_cast<Int>(rows) == 0;
  }
};

constexpr bool has_one_scale(const Scheme& scheme) {
  return scheme.block_rows == 0 && scheme.block_columns == 0;
}

/// Throws unless `scheme` is a valid FP8 scheme. The caller has ruled out MXFP8 and NVFP4.
void check_fp8_scheme(const Check& check, const Scheme& scheme);

Dims fp8_scale_shape(const Dims& shape, const Scheme& scheme);

void check_fp8_scale(const Argument& argument, const TensorView& scale, const Scheme& scheme,
                     const Dims& shape);

/// Validated scales in a shape that binds to a RowSpace. A per-tensor scale, which may have any
/// rank, becomes [1].
TensorView fp8_scale_rows(const TensorView& scale, const Scheme& scheme);

}  // namespace spotweld
