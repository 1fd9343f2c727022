// Matrix multiplication, fused with the steps after it.
#pragma once

#include <optional>

#include "spotweld/activation.hpp"
#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// A call with at most this many rows reads the weight once, and gives each row the bits that it
/// gets alone.
inline constexpr int kMaxSkinnyRows = 16;

/// out = activation(product + bias) + residual, in FP32 with one rounding. Absent terms drop out.
struct Epilogue {
  /// [N] after any leading ones. The dtype of x, or float32.
  std::optional<TensorView> bias = {};
  Activation activation = Activation::kNone;
  /// Broadcasts against the output in all but the last dimension. The dtype of x, or float32.
  std::optional<TensorView> residual = {};
};

/// The product is x @ weight^T, summed in FP32 in an order that is the same from run to run.
///
/// `x` is [..., K], as float32, float16 or bfloat16, and `weight` is [N, K] in the same dtype.
/// `out` is [..., N], in that dtype or float32. It may be the residual, and overlaps nothing else.
/// With K = 0 the product is zero.
SPOTWELD_API void linear(const TensorView& x, const TensorView& weight, const Epilogue& epilogue,
                         const TensorView& out, Stream stream = nullptr);

}  // namespace spotweld
