// Quantized tensors: FP8 with any block size, MXFP8 and NVFP4.
//
// A quantized tensor is a tensor of narrow codes and a tensor of scales, with one scale for each
// block of its last two dimensions. A scale is dynamic if it is derived from the block's values,
// and static if the caller gives it. Every device produces the same bytes, and the layouts are the
// same in every release.
//
// In the rules below, amax is the largest magnitude in a block, ignoring NaN. Each step is one
// correctly rounded FP32 operation. Conversions to codes round to nearest even, and saturate.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <variant>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// How values are stored: the code type, the block that shares a scale, and the scale type.
///
/// Every scheme but kMxfp8 and kNvfp4 is an FP8 scheme. Its codes are E4M3, E4M3FNUZ or E5M2, and
/// its scales are float32, bfloat16, float16 or E8M0. A block size of 0 means the whole axis, and
/// two of them mean one scale for the whole tensor, batch dimensions included. With F the largest
/// code:
///
///   scale = max(max(min(amax, upper_bound), amax_floor) / F, scale_floor)
///   scale is rounded up to a power of two if asked, and then rounded to scale_dtype
///   code  = x / scale, using that stored scale
///
/// A NaN gets a NaN code, and changes no other value. An infinity makes a dynamic scale non-finite,
/// so that its whole block decodes to NaN. Under a static scale it saturates. If the scale is 0, or
/// its reciprocal overflows, the codes are zeros. A dynamic float16 scale is at least 2^-24, unless
/// `amax_floor` is 0.
struct Scheme {  // NOLINT(clang-analyzer-optin.performance.Padding): the order is API.
  DType dtype;
  std::int64_t block_rows;
  std::int64_t block_columns;
  DType scale_dtype;
  bool power_of_two = false;  ///< Rounds dynamic scales up to a power of two, as E8M0 does.
  float upper_bound = std::numeric_limits<float>::infinity();
  float amax_floor = 1e-10F;
  float scale_floor = 0;    ///< For power-of-two scales, 0 stands for 1e-10.
  bool reciprocal = false;  ///< Computes codes as `x * (1 / scale)` instead of `x / scale`.

  bool operator==(const Scheme&) const = default;
};

/// E4M3 codes with one float32 scale for each tensor, row, group of 1 x 128, or block of 128 x 128.
inline constexpr Scheme kFp8Tensor{DType::kFloat8E4M3, 0, 0, DType::kFloat32};
inline constexpr Scheme kFp8Row{DType::kFloat8E4M3, 1, 0, DType::kFloat32};
inline constexpr Scheme kFp8Group{DType::kFloat8E4M3, 1, 128, DType::kFloat32};
inline constexpr Scheme kFp8Block{DType::kFloat8E4M3, 128, 128, DType::kFloat32};
/// MXFP8. A block's scale s is the smallest power of two that is at least amax / 448 and 2^-127,
/// and a code is e4m3(x / s). The scale rounds up, unlike the OCP recipe's, so no finite value
/// saturates. A NaN gets code 0x7F. An infinity makes a dynamic scale NaN (0xFF).
inline constexpr Scheme kMxfp8{DType::kFloat8E4M3, 1, 32, DType::kFloat8E8M0};
/// NVFP4. With G the global scale, a block's scale is `s = e4m3(G * (amax * (1 / 6)))`, and a code
/// is `e2m1(x * (1 / (s * (1 / G))))`. Values above 2688 / G saturate, and a block whose scale
/// rounds to 0 gets zero codes. A NaN makes its block's scale NaN (0x7F), even a static one, and an
/// infinity does so to a dynamic one.
inline constexpr Scheme kNvfp4{DType::kFloat4E2M1x2, 1, 16, DType::kFloat8E4M3};

/// A quantized tensor of logical shape [..., rows, width], whose values are
/// `data * scale / global_scale`. A 1-D tensor is one row. The rank of an MXFP8 or NVFP4 tensor is
/// at most 13.
struct QuantizedView {
  /// The codes, of data_shape(), as `scheme.dtype` or kUInt8. Rows that are a multiple of 4 bytes
  /// may also be given as little-endian kInt32 words.
  TensorView data;
  /// The scales, of scale_shape(), as `scheme.scale_dtype`, or as kUInt8 if they are single bytes.
  ///
  /// FP8 scales may have any strides, and a single scale for the whole tensor may have any rank.
  /// MXFP8 and NVFP4 scales must be contiguous in their last five dimensions. An input may instead
  /// have those unswizzled, as checkpoints do: [..., rows, blocks in a row], with any strides.
  TensorView scale;
  Scheme scheme;
  /// One float32 on the device of `data`, which NVFP4 requires and no other scheme takes. It brings
  /// the tensor into the narrow range of the block scales. Operators only read it, so compute it
  /// first, for example with derive_global_scale().
  std::optional<TensorView> global_scale = {};
};

/// The destination of a quantized result.
struct QuantizedOutput {
  QuantizedView tensor;
  /// Static scales, with the shape and dtype of `tensor.scale`. They are used instead of dynamic
  /// ones, and are copied to `tensor.scale`.
  std::optional<TensorView> static_scale = {};
  /// Room for the unquantized result: any tensor that the operator would accept as a plain `out`. A
  /// norm or an activation needs it for dynamic scales whose `block_rows` is not 1, and gemm.hpp
  /// says when scaled_mm() does. The operator writes there, and then quantizes that. quantize()
  /// never needs it.
  std::optional<TensorView> scratch = {};
};

/// The destination of a result, which is either a plain tensor or a quantized one. A quantized
/// result has exactly the bytes that quantize() would make of the plain one.
using Output = std::variant<TensorView, QuantizedOutput>;

/// Returns the shape of the codes, in bytes, for a tensor of logical shape `shape`. For NVFP4 the
/// last dimension is ceil(width / 2), and the even element of each pair is in the low nibble.
SPOTWELD_API Dims data_shape(const Dims& shape, const Scheme& scheme);

/// Returns the shape of the scales for a tensor of logical shape `shape`.
///
/// For FP8 it is [..., blocks down, blocks across], or all ones if the whole tensor has one scale.
///
/// MXFP8 and NVFP4 scales are swizzled into tiles of 128 rows by 4 blocks, as Blackwell's
/// block-scaled matmuls read them. Each matrix of a batch is padded separately. With C blocks in a
/// row, the shape, and the index of the scale of row t and block c, are:
///
///   [..., ceil(rows / 128), ceil(C / 4), 32,     4,            4    ]
///   [..., t / 128,          c / 4,       t % 32, t % 128 / 32, c % 4]
SPOTWELD_API Dims scale_shape(const Dims& shape, const Scheme& scheme);

/// Writes the NVFP4 global scale that suits `x` to `out`, which is one float32.
///
/// The scale is 2688 (the largest code times the largest block scale) divided by the largest finite
/// magnitude in `x`. It is at most 2^118, which is also the result for a tensor of zeros.
SPOTWELD_API void derive_global_scale(const TensorView& x, const TensorView& out,
                                      Stream stream = nullptr);

/// Quantizes `x`, which is float32, float16 or bfloat16. Blocks at the edges may be partial. The
/// padding of MXFP8 and NVFP4 scales is written as zeros.
SPOTWELD_API void quantize(const TensorView& x, const QuantizedOutput& out,
                           Stream stream = nullptr);

/// Decodes `q` into `out`, which has the logical shape and is float32, float16 or bfloat16.
SPOTWELD_API void dequantize(const QuantizedView& q, const TensorView& out,
                             Stream stream = nullptr);

/// Converts E4M3 codes to E4M3FNUZ, the format of AMD's MI300, keeping the tensor's values.
///
/// A byte is worth half as much in E4M3FNUZ, so the scales double, and the codes of -0 and NaN
/// change. A scale too large to double stays as it is, and its codes double instead.
///
/// `out` has the scheme of `q`, but with E4M3FNUZ codes, and with float32 scales if those of `q`
/// are float16. Its codes and its scales may each be the same memory as those of `q`, if the
/// elements have the same size.
SPOTWELD_API void to_e4m3fnuz(const QuantizedView& q, const QuantizedView& out,
                              Stream stream = nullptr);

}  // namespace spotweld
