// Resolves an FP8 scheme into block sizes and a ScaleRule, and validates schemes and scale tensors.
#include "quant/formats/fp8_blocks.hpp"

#include <algorithm>

namespace spotweld {
namespace {

/// The size of a block along an axis of length `extent`. A size of 0 means the whole axis.
std::int64_t clipped(std::int64_t block, std::int64_t extent) {
  return std::max<std::int64_t>(block == 0 ? extent : std::min(block, extent), 1);
}

std::int64_t blocks_along(std::int64_t block, std::int64_t extent) {
  return block == 0 ? 1 : ceil_div(extent, clipped(block, extent));
}

float fp8_max(DType dtype) {
  return dtype == DType::kFloat8E4M3 ? 448.0F : dtype == DType::kFloat8E5M2 ? 57344.0F : 240.0F;
}

float max_scale(DType dtype, bool power_of_two) {
  if (dtype == DType::kFloat16) return power_of_two ? 32768 : 65504;
  return 0x1p127F;
}

/// The scheme's scale_floor, raised where the scale dtype needs it. For power-of-two scales, a
/// floor of 0 stands for 1e-10.
float min_scale(const Scheme& scheme, bool power_of_two) {
  constexpr float kPowerOfTwoFloor = 1e-10F, kMinFloat16 = 0x1p-24F;
  const float floor =
      power_of_two && scheme.scale_floor == 0 ? kPowerOfTwoFloor : scheme.scale_floor;
  // The purpose of amax_floor is to keep the scale above 0, but float16 would round amax_floor / F
  // to 0.
  const bool underflows = scheme.scale_dtype == DType::kFloat16 && scheme.amax_floor > 0;
  return underflows ? std::max(floor, kMinFloat16) : floor;
}

ScaleRule rule_of(const Scheme& scheme) {
  const bool power_of_two = scheme.power_of_two || scheme.scale_dtype == DType::kFloat8E8M0;
  return {.type = {scheme.scale_dtype},
          .power_of_two = power_of_two,
          .fp8_max = fp8_max(scheme.dtype),
          .upper_bound = scheme.upper_bound,
          .amax_floor = scheme.amax_floor,
          .scale_floor = min_scale(scheme, power_of_two),
          .scale_ceiling = max_scale(scheme.scale_dtype, power_of_two)};
}

}  // namespace

Fp8Blocks::Fp8Blocks(const Scheme& scheme, const Dims& shape)
    : dtype(scheme.dtype),
      reciprocal(scheme.reciprocal),
      default_format(dtype == DType::kFloat8E4M3 && scheme.scale_dtype == DType::kFloat32 &&
                     !reciprocal && !scheme.power_of_two),
      per_tensor(has_one_scale(scheme)),
      per_row(blocks_along(scheme.block_columns, shape[-1]) == 1),
      rows(per_tensor || shape.rank() == 1 ? 1 : clipped(scheme.block_rows, shape[-2])),
      columns(clipped(scheme.block_columns, shape[-1])),
      columns_divmod(std::min(columns, RowGrid::kCompactWidth)),
      rule(rule_of(scheme)) {}

void check_fp8_scheme(const Check& check, const Scheme& scheme) {
  const DType dtype = scheme.dtype;
  if (dtype != DType::kFloat8E4M3 && dtype != DType::kFloat8E4M3Fnuz &&
      dtype != DType::kFloat8E5M2) {
    check.fail("scheme", "MXFP8 or NVFP4, or of float8_e4m3fn, float8_e4m3fnuz or float8_e5m2",
               name_of(dtype));
  }
  const DType scale = scheme.scale_dtype;
  if (scale != DType::kFloat32 && scale != DType::kBFloat16 && scale != DType::kFloat16 &&
      scale != DType::kFloat8E8M0) {
    check.fail("scheme.scale_dtype", "float32, bfloat16, float16 or float8_e8m0fnu",
               name_of(scale));
  }
  if (scheme.block_rows < 0 || scheme.block_columns < 0) {
    check.fail("scheme.block", "free of negative sizes",
               to_string(Dims{scheme.block_rows, scheme.block_columns}));
  }
  if (!(scheme.upper_bound > 0)) {
    check.fail("scheme.upper_bound", "above 0", to_string(scheme.upper_bound));
  }
  check.finite_and_not_negative("scheme.amax_floor", scheme.amax_floor);
  check.finite_and_not_negative("scheme.scale_floor", scheme.scale_floor);
}

Dims fp8_scale_shape(const Dims& shape, const Scheme& scheme) {
  Dims result = shape;
  for (int axis = 0; has_one_scale(scheme) && axis < shape.rank(); ++axis) result[axis] = 1;
  result[-1] = blocks_along(scheme.block_columns, shape[-1]);
  if (shape.rank() > 1) result[-2] = blocks_along(scheme.block_rows, shape[-2]);
  return result;
}

void check_fp8_scale(const Argument& argument, const TensorView& scale, const Scheme& scheme,
                     const Dims& shape) {
  if (!has_one_scale(scheme) || scale.numel() != 1) argument.shape(fp8_scale_shape(shape, scheme));
  const bool bytes = size_of(scheme.scale_dtype) == 1;
  argument.dtype({scheme.scale_dtype, bytes ? DType::kUInt8 : scheme.scale_dtype});
}

TensorView fp8_scale_rows(const TensorView& scale, const Scheme& scheme) {
  if (!has_one_scale(scheme)) return scale;
  return TensorView::contiguous(scale.data, scale.dtype, scale.device, {1});
}

}  // namespace spotweld
