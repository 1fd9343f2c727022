// A tensor that may be quantized, as kernels read and write it, and the entry points' part in that.
#pragma once

#include <cstdint>
#include <string_view>
#include <variant>

#include "core/check.hpp"
#include "core/rows.hpp"
#include "quant/formats/fp8_blocks.hpp"
#include "quant/formats/scale_tiles.hpp"
#include "spotweld/quant.hpp"

namespace spotweld {

/// Only an input is ever unswizzled. Unswizzled MXFP8 is kFp8.
enum class Encoding : std::uint8_t { kPlain, kMxfp8, kNvfp4, kFp8, kUnswizzledNvfp4 };

struct EncodedRows {
  Encoding encoding = Encoding::kPlain;
  Rows data;  ///< Rows of bytes, unless plain.
  /// For MXFP8 and NVFP4, the start of each row's matrix of scales, which grid axis 0 runs down.
  /// If unswizzled, the row's own scales. For FP8, see Fp8Blocks::scales_of.
  Rows scale;
  Rows static_scale;
  ScaleTiles tiles = {};
  const float* global_scale = nullptr;
  Fp8Blocks fp8;

  /// Where the row's scales in `scales` begin, for ScaleTiles::block_offset to go on from.
  template <class Index>
  SPOTWELD_INLINE std::uint8_t* scales_of(const Rows& scales, const Index& index) const {
    return scales[index].template as<std::uint8_t>() + tiles.row_offset(index.along[0]);
  }

  SPOTWELD_INLINE bool plain_and_contiguous() const {
    return encoding == Encoding::kPlain && data.first.step == 1;
  }

  /// About `wanted` columns, a multiple of 32, or as many more as keep a dynamic scale's together.
  SPOTWELD_INLINE std::int64_t segment_columns(std::int64_t wanted) const {
    return encoding == Encoding::kFp8 && !static_scale ? round_up(wanted, fp8.columns) : wanted;
  }

  SPOTWELD_INLINE float load_global_scale() const { return global_scale ? *global_scale : 1.0F; }

  template <class Index>
  SPOTWELD_INLINE void clear_padding(const Index& index, int worker, int workers) const {
    if (!tiles.has_padding(index.along[0])) return;
    tiles.clear_padding(scale[index].template as<std::uint8_t>(), index.along[0], worker, workers);
  }
};

/// Throws unless the scheme is one that the kernels have.
Encoding encoding_of(const Check& check, const Scheme& scheme);

/// Validates the argument "q", a quantized input of logical shape `shape`.
void check_quantized_input(Check& check, const QuantizedView& q, const Dims& shape);

/// What an operator calls the scales that it is given.
struct ScaleNames {
  std::string_view scale;
  std::string_view global_scale;
};

inline constexpr ScaleNames kOwnScaleNames{"scale", "global_scale"};
inline constexpr ScaleNames kFusedScaleNames{"quant_scale", "quant_global_scale"};

/// Validates the argument "out", a result with the shape of `x`.
void check_output(Check& check, const Output& out, const TensorView& x);
/// The same for quantize(), which takes every scheme.
void check_quantizer_output(Check& check, const QuantizedOutput& out, const TensorView& x);

/// All that an operator does for a result with no elements: FP8 may still have scales, which become
/// the static ones or those of zeros.
void write_scales_of_nothing(const Output& out, const Dims& shape, Stream stream);

inline bool derives_scales_across_rows(const QuantizedOutput& out) {
  return out.tensor.scheme.block_rows != 1 && !out.static_scale;
}

/// Produces a validated result with the shape of `x`. `write(target)` runs the operator's kernels,
/// which see one row at a time, and is given only targets that such kernels can finish.
template <class Write>
void produce(const Output& out, const TensorView& x, Stream stream, const Write& write) {
  if (x.numel() == 0) return write_scales_of_nothing(out, x.shape, stream);
  const auto* quantized = std::get_if<QuantizedOutput>(&out);
  if (quantized == nullptr || !derives_scales_across_rows(*quantized)) return write(out);
  const TensorView& plain = quantized->scratch.value();
  write(plain);
  quantize(plain, *quantized, stream);
}

/// Has `space` describe a validated tensor in `slot`.
void bind(RowSpace& space, EncodedRows& slot, const QuantizedView& tensor, const Dims& shape);
void bind(RowSpace& space, EncodedRows& slot, const Output& out, const Dims& shape);

}  // namespace spotweld
