// EncodedRows, the kernels' view of a tensor that may be quantized, and the helpers with which an
// entry point validates and binds one. An operator gets a quantized output by calling
// check_output(), write_output() and bind().
//
// A "code" is a stored FP8 or FP4 value. Static scales come from the caller, and dynamic scales are
// computed from the data. formats/ has the rules of each format.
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

/// How a tensor is stored. kMxfp8 and kNvfp4 have swizzled scales (formats/scale_tiles.hpp). Only
/// inputs may have them unswizzled, and unswizzled MXFP8 is handled as kFp8.
enum class Encoding : std::uint8_t { kPlain, kMxfp8, kNvfp4, kFp8, kUnswizzledNvfp4 };

/// The rows of a plain or quantized tensor, with their scales.
struct EncodedRows {
  Encoding encoding = Encoding::kPlain;
  Rows data;  ///< The values if the tensor is plain, and otherwise the codes, as bytes.
  /// With swizzled scales, this gives the start of the scales of a row's matrix, and grid axis 0 is
  /// the row within that matrix. With unswizzled NVFP4 it gives the row's own scales. With FP8,
  /// index it through Fp8Blocks::scales_of().
  Rows scale;
  Rows static_scale;  ///< Absent if the scales are dynamic. Indexed like `scale`.
  ScaleTiles tiles = {};
  const float* global_scale = nullptr;
  Fp8Blocks fp8;

  /// The address of a row's first swizzled scale in `scales`. Add ScaleTiles::block_offset() to
  /// reach the others.
  template <class Index>
  SPOTWELD_INLINE std::uint8_t* scales_of(const Rows& scales, const Index& index) const {
    return scales[index].template as<std::uint8_t>() + tiles.row_offset(index.along[0]);
  }

  SPOTWELD_INLINE bool plain_and_contiguous() const {
    return encoding == Encoding::kPlain && data.first.step == 1;
  }

  /// The width of the segments into which a row may be cut. `wanted` is a multiple of 32, and is
  /// rounded up so that no block with a dynamic scale is split.
  SPOTWELD_INLINE std::int64_t segment_columns(std::int64_t wanted) const {
    return encoding == Encoding::kFp8 && !static_scale ? round_up(wanted, fp8.columns) : wanted;
  }

  SPOTWELD_INLINE float load_global_scale() const { return global_scale ? *global_scale : 1.0F; }

  /// Zeroes this row's share of the padding of swizzled scales.
  template <class Index>
  SPOTWELD_INLINE void clear_padding(const Index& index, int worker, int workers) const {
    if (!tiles.has_padding(index.along[0])) return;
    tiles.clear_padding(scale[index].template as<std::uint8_t>(), index.along[0], worker, workers);
  }
};

/// The encoding of `scheme`. Throws if the scheme is not supported.
Encoding encoding_of(const Check& check, const Scheme& scheme);

/// Validates the argument "q", a quantized input of logical shape `shape`.
void check_quantized_input(Check& check, const QuantizedView& q, const Dims& shape);

/// The names by which an operator's error messages refer to the caller's scales.
struct ScaleNames {
  std::string_view scale;
  std::string_view global_scale;
};

inline constexpr ScaleNames kOwnScaleNames{"scale", "global_scale"};
inline constexpr ScaleNames kFusedScaleNames{"quant_scale", "quant_global_scale"};

/// Validates the argument "out" of a fused operator. Its logical shape is that of `x`.
void check_output(Check& check, const Output& out, const TensorView& x);
/// Validates the argument "out" of quantize(), which needs no scratch tensor for any scheme.
void check_quantizer_output(Check& check, const QuantizedOutput& out, const TensorView& x);
/// Validates the argument "out" of an operator that ends with a call of quantize() on `x`.
void check_fused_quantizer_output(Check& check, const QuantizedOutput& out, const TensorView& x);

/// Completes an output that has no elements. An empty FP8 tensor may still have scales, which are
/// set to the static scales or to the scale of a block of zeros.
void write_empty_tensor_scales(const Output& out, const Dims& shape, Stream stream);

/// True if a dynamic scale depends on several rows, so that a row kernel cannot compute it.
inline bool derives_scales_across_rows(const QuantizedOutput& out) {
  return out.tensor.scheme.block_rows != 1 && !out.static_scale;
}

/// Writes the validated output `out`, which has the shape of `x`. `write(target)` launches the
/// operator's row kernel. If the scales span rows, the target is the caller's plain scratch tensor,
/// which is then quantized into `out`.
template <class Write>
void write_output(const Output& out, const TensorView& x, Stream stream, const Write& write) {
  if (x.numel() == 0) return write_empty_tensor_scales(out, x.shape, stream);
  const auto* quantized = std::get_if<QuantizedOutput>(&out);
  if (quantized == nullptr || !derives_scales_across_rows(*quantized)) return write(out);
  const TensorView& plain = quantized->scratch.value();
  write(plain);
  quantize(plain, *quantized, stream);
}

/// Binds a validated tensor to `slot`, as RowSpace::bind() does for a plain one.
void bind(RowSpace& space, EncodedRows& slot, const QuantizedView& tensor, const Dims& shape);
void bind(RowSpace& space, EncodedRows& slot, const Output& out, const Dims& shape);

}  // namespace spotweld
