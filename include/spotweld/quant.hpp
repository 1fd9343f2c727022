// Quantized tensors. docs/quantization.md and docs/fp8.md give the rules and the byte layouts.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// How values are stored: their type, the block that shares one scale, and that scale's type.
///
/// Any scheme but kMxfp8 and kNvfp4 is an FP8 one. Its codes are E4M3, E4M3FNUZ or E5M2, and its
/// scales float32, bfloat16, float16 or E8M0. A block size of 0 means the whole axis, and two of
/// them mean one scale for the whole tensor. With F the largest code, a block's dynamic scale is
/// `max(max(min(amax, upper_bound), amax_floor) / F, scale_floor)`.
struct Scheme {  // NOLINT(clang-analyzer-optin.performance.Padding): the order is API.
  DType dtype;
  std::int64_t block_rows;
  std::int64_t block_columns;
  DType scale_dtype;
  bool power_of_two = false;  ///< Rounds dynamic scales up to one. E8M0 scales always are.
  float upper_bound = std::numeric_limits<float>::infinity();
  float amax_floor = 1e-10F;
  float scale_floor = 0;    ///< For powers of two, 0 stands for 1e-10.
  bool reciprocal = false;  ///< Codes come from `x * (1 / scale)` and not `x / scale`.

  bool operator==(const Scheme&) const = default;
};

inline constexpr Scheme kFp8Tensor{DType::kFloat8E4M3, 0, 0, DType::kFloat32};
inline constexpr Scheme kFp8Row{DType::kFloat8E4M3, 1, 0, DType::kFloat32};
inline constexpr Scheme kFp8Group{DType::kFloat8E4M3, 1, 128, DType::kFloat32};
inline constexpr Scheme kFp8Block{DType::kFloat8E4M3, 128, 128, DType::kFloat32};
inline constexpr Scheme kMxfp8{DType::kFloat8E4M3, 1, 32, DType::kFloat8E8M0};
inline constexpr Scheme kNvfp4{DType::kFloat4E2M1x2, 1, 16, DType::kFloat8E4M3};

/// A quantized [..., rows, width] tensor. A value is `data * scale / global_scale`.
struct QuantizedView {
  /// Of data_shape(), as `scheme.dtype` or kUInt8. Rows of whole words may also come as kInt32.
  TensorView data;
  /// Of scale_shape(), as `scheme.scale_dtype`, or as kUInt8 if that is one byte. FP8 scales have
  /// any strides, and a tensor's only one any rank. The others are contiguous in their last five
  /// dimensions. An input may also have those unswizzled, as [..., rows, blocks] with any strides.
  TensorView scale;
  Scheme scheme;
  /// NVFP4 needs this, and no other scheme takes it: one float32 on the data's device, such as that
  /// of derive_global_scale(). Operators only read it.
  std::optional<TensorView> global_scale = {};
};

/// Where an operator puts a quantized result.
struct QuantizedOutput {
  QuantizedView tensor;
  /// Scales to use instead of deriving them from the values. They are copied to `tensor.scale`.
  std::optional<TensorView> static_scale = {};
  /// Room for the plain result: any tensor that the operator would take as a plain `out`. All but
  /// quantize() need it for dynamic scales that span rows. They write there, then quantize that.
  std::optional<TensorView> scratch = {};
};

/// Where an operator puts a result: in the input's dtype, or quantized. A quantized result has
/// exactly the bytes of quantize() applied to the plain one.
using Output = std::variant<TensorView, QuantizedOutput>;

/// The shape, in bytes, of the data of a tensor of logical shape `shape`.
SPOTWELD_API Dims data_shape(const Dims& shape, const Scheme& scheme);

/// The shape of its scales. For FP8 that is [..., blocks down, blocks across], or all ones for one
/// scale. Otherwise it is [..., ceil(rows / 128), ceil(blocks in a row / 4), 32, 4, 4].
SPOTWELD_API Dims scale_shape(const Dims& shape, const Scheme& scheme);

/// Writes the NVFP4 global scale that suits `x` to `out`, which is one float32. It is 2688 over the
/// largest finite magnitude in `x`, and at most 2^118, which is also that of zeros.
SPOTWELD_API void derive_global_scale(const TensorView& x, const TensorView& out,
                                      Stream stream = nullptr);

/// Quantizes `x` (float32, float16 or bfloat16) in blocks of its last two dimensions. Those at the
/// edges may be partial. The padding of MXFP8 and NVFP4 scales is zeroed.
SPOTWELD_API void quantize(const TensorView& x, const QuantizedOutput& out,
                           Stream stream = nullptr);

/// Decodes `q` into `out` (float32, float16 or bfloat16), whose shape is the logical one.
SPOTWELD_API void dequantize(const QuantizedView& q, const TensorView& out,
                             Stream stream = nullptr);

/// Writes the values of an FP8 tensor of E4M3 codes to `out`, whose scheme differs in having
/// E4M3FNUZ, and float32 scales in place of float16 ones. The codes of -0 and NaN change and the
/// scales double. A scale too large to double stays, and its codes double. Each part of `out` may
/// be the same memory as that of `q`, if its elements have the same size.
SPOTWELD_API void to_e4m3fnuz(const QuantizedView& q, const QuantizedView& out,
                              Stream stream = nullptr);

}  // namespace spotweld
