// The shapes, validation and binding of quantized tensors.
#include "quant/encoded_rows.hpp"

#include <string>

#include "quant/formats/microscaled.hpp"
#include "quant/fp8_transforms.hpp"
#include "quant/operand.hpp"

namespace spotweld {
namespace {

/// Swizzled scales end in the dimensions [row tiles, column tiles, 32, 4, 4].
constexpr int kTileRank = 5;

static_assert(kMxfp8.block_columns == Mxfp8::kBlock && kNvfp4.block_columns == Nvfp4::kBlock);

bool is_fp8(const Scheme& scheme) { return scheme != kMxfp8 && scheme != kNvfp4; }

ScaleTiles tiles_of(const Dims& shape, const Scheme& scheme) {
  return {shape.rank() > 1 ? shape[-2] : 1, ceil_div(shape[-1], scheme.block_columns)};
}

void check_layout_query(std::string_view name, const Dims& shape, const Scheme& scheme) {
  const Check check(name);
  encoding_of(check, scheme);
  if (shape.rank() == 0) check.fail("shape rank", "at least 1", "0");
}

void check_data(const Argument& argument, const QuantizedView& q, const Dims& shape) {
  argument.dtype({q.scheme.dtype, DType::kUInt8, DType::kInt32});
  Dims expected = data_shape(shape, q.scheme);
  if (q.data.dtype != DType::kInt32) {
    argument.shape(expected);
    return;
  }
  if (expected[-1] % 4 != 0) {
    argument.fail("dtype", "a byte type for rows of " + std::to_string(expected[-1]) + " bytes",
                  "int32");
  }
  expected[-1] /= 4;
  argument.shape(expected);
  if (expected[-1] > 1 && q.data.strides[-1] != 1 && q.data.numel() != 0) {
    argument.fail("strides", "1 in the last dimension", to_string(q.data.strides));
  }
}

void check_scale(const Argument& argument, const TensorView& scale, const Scheme& scheme,
                 const Dims& shape) {
  if (is_fp8(scheme)) return check_fp8_scale(argument, scale, scheme, shape);
  argument.dtype({scheme.scale_dtype, DType::kUInt8}).shape(scale_shape(shape, scheme));
  if (scale.numel() == 0) return;
  std::int64_t stride = 1;
  for (int axis = -1; axis >= -kTileRank; stride *= scale.shape[axis--]) {
    if (scale.shape[axis] > 1 && scale.strides[axis] != stride) {
      argument.fail("strides", "contiguous in the last five dimensions", to_string(scale.strides));
    }
  }
}

void check_scheme(Check& check, const QuantizedView& q, const Dims& shape,
                  std::string_view global_scale_name) {
  constexpr int kMaxRank = Dims::kMaxRank - (kTileRank - 2);
  if (encoding_of(check, q.scheme) != Encoding::kNvfp4 && q.global_scale) {
    check.fail(global_scale_name, "absent unless the scheme is NVFP4", "a tensor");
  }
  if (!is_fp8(q.scheme) && shape.rank() > kMaxRank) {
    check.fail("the rank of a quantized tensor", "at most " + std::to_string(kMaxRank),
               std::to_string(shape.rank()));
  }
  if (q.scheme == kNvfp4 && !q.global_scale) {
    check.fail(global_scale_name, "given for NVFP4, as 2688 over the largest magnitude", "none");
  }
  check.input(global_scale_name, q.global_scale).scalar();
}

void check_quantized_output(Check& check, const QuantizedOutput& out, const TensorView& x,
                            const ScaleNames& names) {
  const QuantizedView& q = out.tensor;
  check_scheme(check, q, x.shape, names.global_scale);
  if (out.static_scale) {
    check_scale(check.input(names.scale, out.static_scale, Check::Access::kReadOrReplace),
                *out.static_scale, q.scheme, x.shape);
  }
  check_data(check.output("out.data", q.data), q, x.shape);
  check_scale(check.output("out.scale", q.scale), q.scale, q.scheme, x.shape);
}

/// The view of `scale` that EncodedRows::scale is bound to. Swizzled scales become [..., 1, 1], so
/// that every row of a matrix gets the address of that matrix's first tile.
TensorView scale_rows(const TensorView& scale, const QuantizedView& tensor) {
  if (!is_swizzled(tensor)) return fp8_scale_rows(scale, tensor.scheme);
  TensorView starts{scale.data, DType::kUInt8, scale.device, {}, {}};
  for (int axis = 0; axis < scale.rank() - kTileRank + 2; ++axis) {
    starts.shape.push_back(axis < scale.rank() - kTileRank ? scale.shape[axis] : 1);
    starts.strides.push_back(scale.strides[axis]);
  }
  return starts;
}

}  // namespace

Encoding encoding_of(const Check& check, const Scheme& scheme) {
  if (scheme == kMxfp8) return Encoding::kMxfp8;
  if (scheme == kNvfp4) return Encoding::kNvfp4;
  check_fp8_scheme(check, scheme);
  return Encoding::kFp8;
}

Dims data_shape(const Dims& shape, const Scheme& scheme) {
  check_layout_query("data_shape", shape, scheme);
  Dims result = shape;
  if (scheme.dtype == DType::kFloat4E2M1x2) result[-1] = ceil_div(shape[-1], 2);
  return result;
}

Dims scale_shape(const Dims& shape, const Scheme& scheme) {
  check_layout_query("scale_shape", shape, scheme);
  if (is_fp8(scheme)) return fp8_scale_shape(shape, scheme);
  const ScaleTiles tiles = tiles_of(shape, scheme);
  Dims result;
  for (int axis = 0; axis < shape.rank() - 2; ++axis) result.push_back(shape[axis]);
  for (const std::int64_t size : Dims{tiles.row_tiles, tiles.column_tiles, 32, 4, 4}) {
    result.push_back(size);
  }
  return result;
}

bool is_swizzled(const QuantizedView& q) {
  return !is_fp8(q.scheme) && q.scale.rank() != q.data.rank();
}

void check_operand(Check& check, const OperandNames& names, const QuantizedView& q,
                   const Dims& shape) {
  const Argument data = check.input(names.data, q.data);
  check_scheme(check, q, shape, names.global_scale);
  check_data(data, q, shape);
  const Argument scale = check.input(names.scale, q.scale);
  (is_swizzled(q) ? check_scale : check_fp8_scale)(scale, q.scale, q.scheme, shape);
}

void check_quantized_input(Check& check, const QuantizedView& q, const Dims& shape) {
  check_operand(check, {"q.data", "q.scale", "q.global_scale"}, q, shape);
}

void check_output(Check& check, const Output& out, const TensorView& x) {
  if (const auto* plain = std::get_if<TensorView>(&out)) {
    check.output("out", *plain).like(x);
    return;
  }
  const auto& quantized = std::get<QuantizedOutput>(out);
  check_quantized_output(check, quantized, x, kFusedScaleNames);
  if (!derives_scales_across_rows(quantized)) return;
  if (!quantized.scratch) {
    check.fail("out.scratch", "given for dynamic scales that span rows", "none");
  }
  check.output("out.scratch", quantized.scratch).like(x);
}

void check_quantizer_output(Check& check, const QuantizedOutput& out, const TensorView& x) {
  check_quantized_output(check, out, x, kOwnScaleNames);
}

void check_fused_quantizer_output(Check& check, const QuantizedOutput& out, const TensorView& x) {
  check_quantized_output(check, out, x, kFusedScaleNames);
}

void write_empty_tensor_scales(const Output& out, const Dims& shape, Stream stream) {
  const auto* quantized = std::get_if<QuantizedOutput>(&out);
  if (quantized == nullptr || !is_fp8(quantized->tensor.scheme)) return;
  const QuantizedView& q = quantized->tensor;
  const ScaleRule rule = Fp8Blocks(q.scheme, shape).rule;
  const TensorView scales = fp8_scale_rows(q.scale, q.scheme);
  if (const auto& given = quantized->static_scale) {
    return set_scales(fp8_scale_rows(*given, q.scheme), 1, rule.type, scales, stream);
  }
  set_scales({}, rule.type.decode(rule.code_for(0)), rule.type, scales, stream);
}

void bind(RowSpace& space, EncodedRows& slot, const QuantizedView& tensor, const Dims& shape) {
  if (is_swizzled(tensor)) {
    slot.encoding = tensor.scheme == kNvfp4 ? Encoding::kNvfp4 : Encoding::kMxfp8;
    slot.tiles = tiles_of(shape, tensor.scheme);
    space.keep_matrix_rows();
  } else if (tensor.scheme.dtype == kNvfp4.dtype) {
    slot.encoding = Encoding::kUnswizzledNvfp4;
  } else {
    slot.encoding = Encoding::kFp8;
    slot.fp8 = Fp8Blocks(tensor.scheme, shape);
    if (slot.fp8.rows > 1) space.keep_matrix_rows();
  }
  slot.global_scale = scalar_address(tensor.global_scale);
  space.bind(slot.data, tensor.data);
  space.bind(slot.scale, scale_rows(tensor.scale, tensor));
}

void bind(RowSpace& space, EncodedRows& slot, const Output& out, const Dims& shape) {
  if (const auto* plain = std::get_if<TensorView>(&out)) return space.bind(slot.data, *plain);
  const auto& quantized = std::get<QuantizedOutput>(out);
  bind(space, slot, quantized.tensor, shape);
  if (const auto& given = quantized.static_scale) {
    space.bind(slot.static_scale, scale_rows(*given, quantized.tensor));
  }
}

}  // namespace spotweld
