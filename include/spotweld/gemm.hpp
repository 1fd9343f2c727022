// Matrix multiplication, fused with the steps after it.
#pragma once

#include <optional>

#include "spotweld/activation.hpp"
#include "spotweld/api.hpp"
#include "spotweld/quant.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// A call with at most this many rows reads the weight once, and gives each row the bits that it
/// gets alone.
inline constexpr int kMaxSkinnyRows = 16;

/// out = activation(product + bias) + residual, in FP32 with one rounding. Absent terms drop out.
struct Epilogue {
  /// [N] after any leading ones.
  std::optional<TensorView> bias = {};
  Activation activation = Activation::kNone;
  /// Broadcasts against the output in all but the last dimension.
  std::optional<TensorView> residual = {};
};

/// The product is x @ weight^T, summed in FP32 in an order that is the same from run to run.
///
/// `x` is [..., K], as float32, float16 or bfloat16, and `weight` is [N, K] in the same dtype.
/// `out` is [..., N]. It, the bias and the residual are each in that dtype or float32. It may be
/// the residual, and overlaps nothing else. With K = 0 the product is zero.
SPOTWELD_API void linear(const TensorView& x, const TensorView& weight, const Epilogue& epilogue,
                         const TensorView& out, Stream stream = nullptr);

/// The product is that of the values of `a`, [..., K], and the transpose of those of `b`, [N, K].
///
/// They may have any two schemes whose blocks are equally wide, or of which one has a width of 0.
/// `out` is [..., N]. It, the bias and the residual are each float32, float16 or bfloat16. It may
/// be the residual, and overlaps nothing else. With K = 0 the product is zero.
SPOTWELD_API void scaled_mm(const QuantizedView& a, const QuantizedView& b,
                            const Epilogue& epilogue, const TensorView& out,
                            Stream stream = nullptr);

/// The same, with exactly the bytes of quantize() applied to a plain output of `dtype`.
///
/// It goes through `out.scratch`, of `dtype`. Without that, dynamic E4M3 or E5M2 blocks of 1 x 128
/// come out of the matmul's own kernel. Their plain output is then one whose leading dimensions
/// merge as theirs do.
SPOTWELD_API void scaled_mm(const QuantizedView& a, const QuantizedView& b,
                            const Epilogue& epilogue, DType dtype, const QuantizedOutput& out,
                            Stream stream = nullptr);

/// Multiplies rows `offsets[g]` to `offsets[g + 1]` of `a`, [T, K], by matrix `expert_ids[g]` of
/// `b`, [E, N, K], into those of `out`, [T, N]. Id -1 writes zeros. Rows in no group are untouched.
///
/// `offsets` is [G + 1] and `expert_ids` [G], as int32 or int64 on the operands' device. Offsets
/// that fall or leave 0 to T, and ids outside -1 to E - 1, throw: on a GPU, from check() or a later
/// call.
SPOTWELD_API void grouped_scaled_mm(const QuantizedView& a, const QuantizedView& b,
                                    const TensorView& offsets, const TensorView& expert_ids,
                                    const TensorView& out, Stream stream = nullptr);

}  // namespace spotweld
