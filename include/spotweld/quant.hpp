// Block-scaled number formats. docs/quantization.md gives the rounding rules and byte layouts.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// How values are stored: their type, the block that shares one scale, and that scale's type.
struct Scheme {
  DType dtype;
  std::int64_t block_rows;
  std::int64_t block_columns;
  DType scale_dtype;

  bool operator==(const Scheme&) const = default;
};

inline constexpr Scheme kMxfp8{DType::kFloat8E4M3, 1, 32, DType::kFloat8E8M0};
inline constexpr Scheme kNvfp4{DType::kFloat4E2M1x2, 1, 16, DType::kFloat8E4M3};

/// A quantized [..., rows, width] tensor. A value is `data * scale / global_scale`.
struct QuantizedView {
  /// Of data_shape(), as `scheme.dtype` or kUInt8. Rows of whole words may also come as kInt32.
  TensorView data;
  /// Of scale_shape(), as `scheme.scale_dtype` or kUInt8, contiguous in its last five dimensions.
  TensorView scale;
  Scheme scheme;
  /// NVFP4 only: one float32 on the data's device, 1 if absent. Operators only read it.
  std::optional<TensorView> global_scale = {};
};

/// Where an operator puts a quantized result.
struct QuantizedOutput {
  QuantizedView tensor;
  /// Scales to use instead of deriving them from the values. They are copied to `tensor.scale`.
  std::optional<TensorView> static_scale = {};
};

/// Where an operator puts a result: in the input's dtype, or quantized. A quantized result has
/// exactly the bytes of quantize() applied to the plain one.
using Output = std::variant<TensorView, QuantizedOutput>;

/// The shape, in bytes, of the data of a tensor of logical shape `shape`.
SPOTWELD_API Dims data_shape(const Dims& shape, const Scheme& scheme);

/// The shape of its scales: [..., ceil(rows / 128), ceil(blocks in a row / 4), 32, 4, 4].
SPOTWELD_API Dims scale_shape(const Dims& shape, const Scheme& scheme);

/// Quantizes `x` (float32, float16 or bfloat16) in blocks along its last dimension. The last block
/// of a row may be partial. The padding of the scales is zeroed.
SPOTWELD_API void quantize(const TensorView& x, const QuantizedOutput& out,
                           Stream stream = nullptr);

/// Decodes `q` into `out` (float32, float16 or bfloat16), whose shape is the logical one.
SPOTWELD_API void dequantize(const QuantizedView& q, const TensorView& out,
                             Stream stream = nullptr);

}  // namespace spotweld
