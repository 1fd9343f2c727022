// Matrix multiplication of plain and quantized tensors, fused with a bias, an activation and a
// residual.
//
// Weights are [N, K], as PyTorch's nn.Linear holds them. The same call always gives the same bits.
#pragma once

#include <cstdint>
#include <optional>

#include "spotweld/activation.hpp"
#include "spotweld/api.hpp"
#include "spotweld/quant.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// A call of linear() or scaled_mm() with at most this many rows reads the weight once, and gives
/// each row the same bits as a call with that row alone, if the operands are equally aligned. So
/// verifying draft tokens together equals decoding them one by one. Larger calls add in another
/// order, which on a GPU may depend on the number of rows, the strides and the alignment.
inline constexpr int kMaxSkinnyRows = 16;

/// The steps after a matmul: out = activation(product + bias) + residual. They are computed in
/// FP32, with one rounding at the end. Absent terms are left out.
struct Epilogue {
  /// [N], with any leading dimensions of size 1.
  std::optional<TensorView> bias = {};
  Activation activation = Activation::kNone;
  /// Broadcasts against the output in all but the last dimension.
  std::optional<TensorView> residual = {};
};

/// Computes x @ weight^T, accumulated in FP32, and applies the epilogue. It needs no scratch.
///
/// `x` is [..., K], as float32, float16 or bfloat16, and `weight` is [N, K] in the same dtype.
/// Float32 is never rounded to TF32. `out` is [..., N]. The output, the bias and the residual each
/// have the dtype of x or float32. `out` may be the residual. With K = 0 the product is zero.
///
/// The fast GPU kernels need 16-bit operands whose rows are contiguous and 16-byte aligned. If x,
/// the residual and `out` do not all step evenly through their leading dimensions, the call may run
/// as several matmuls, each of which reads the weight again.
///
/// On a CPU, bfloat16 uses AMX or AMD's BF16 instructions where there are any. Both treat subnormal
/// numbers as zero. attention.hpp says what AMX asks of signal stacks.
SPOTWELD_API void linear(const TensorView& x, const TensorView& weight, const Epilogue& epilogue,
                         const TensorView& out, Stream stream = nullptr);

/// The first half of a gated MLP: out = activation(gate) * up, where gate and up are the two halves
/// of x @ weight^T. It gives the bits of linear() followed by swiglu() or geglu().
///
/// `x` is [..., K], `weight` is [2N, K] with the gate's rows first, and `out` is [..., N]. All have
/// one dtype. `activation` must not be kNone. `scratch` is contiguous, 16-byte aligned uint8, of at
/// least gated_linear_scratch_bytes().
SPOTWELD_API void gated_linear(const TensorView& x, const TensorView& weight, Activation activation,
                               const TensorView& out, const TensorView& scratch,
                               Stream stream = nullptr);

/// The scratch that gated_linear() needs for these arguments, whose alignment counts too. That is 0
/// where the matmul's own kernel applies the gate, as Hopper's does for large 16-bit matmuls.
SPOTWELD_API std::int64_t gated_linear_scratch_bytes(const TensorView& x, const TensorView& weight,
                                                     const TensorView& out,
                                                     Stream stream = nullptr);

/// Computes dequantize(a) @ dequantize(b)^T in one kernel, and applies the epilogue.
///
/// `a` is [..., K] and `b` is [N, K]. Their blocks must be equally wide along K, unless one of them
/// has a block width of 0. `out` is [..., N]. The output, the bias and the residual are each
/// float32, float16 or bfloat16. `out` may be the residual. With K = 0 the product is zero.
///
/// The fast GPU kernels need E4M3 codes, in blocks that span K or are a multiple of 128 wide. Above
/// 16 rows they also need Hopper, contiguous 16-byte aligned rows, and blocks of `b` that span K or
/// are a multiple of 128 high. The FP8 tensor cores of Hopper, Ada and RTX Blackwell accumulate
/// with less precision than FP32, so their sums are promoted to FP32 after every 128 products.
SPOTWELD_API void scaled_mm(const QuantizedView& a, const QuantizedView& b,
                            const Epilogue& epilogue, const TensorView& out,
                            Stream stream = nullptr);

/// Runs scaled_mm() with a quantized output, which gets exactly the bytes that quantize() would
/// make of a plain output of `dtype`.
///
/// The matmul's own kernel can write dynamic E4M3 or E5M2 blocks of 1 x 128, such as kFp8Group, and
/// does so if `out.scratch` is absent. The bytes are then those of a plain output whose leading
/// dimensions merge as those of the quantized one do. Any other output needs `out.scratch`, which
/// is [..., N] of `dtype`.
SPOTWELD_API void scaled_mm(const QuantizedView& a, const QuantizedView& b,
                            const Epilogue& epilogue, DType dtype, const QuantizedOutput& out,
                            Stream stream = nullptr);

/// The form of gated_linear() for quantized operands. It gives the bits of scaled_mm() into a plain
/// output of `dtype`, followed by swiglu() or geglu() into `out`.
///
/// `a` is [..., K], `b` is [2N, K] with the gate's rows first, and `out` is [..., N]. A plain `out`
/// has `dtype`. `scratch` is contiguous, 16-byte aligned uint8, of at least
/// gated_scaled_mm_scratch_bytes().
SPOTWELD_API void gated_scaled_mm(const QuantizedView& a, const QuantizedView& b,
                                  Activation activation, DType dtype, const Output& out,
                                  const TensorView& scratch, Stream stream = nullptr);

/// The scratch that gated_scaled_mm() needs for these arguments, whose alignment counts too. That
/// is 0 where the matmul's own kernel applies the gate. Hopper's does so for large matmuls with a
/// 16-bit `dtype` and an N that is a multiple of 128, if it can also write `out`.
SPOTWELD_API std::int64_t gated_scaled_mm_scratch_bytes(const QuantizedView& a,
                                                        const QuantizedView& b, DType dtype,
                                                        const Output& out, Stream stream = nullptr);

/// A grouped scaled_mm() for a mixture of experts. For each group g, it multiplies the rows of `a`
/// from `offsets[g]` up to `offsets[g + 1]` by the weight `b[expert_ids[g]]`, into the same rows of
/// `out`.
///
/// `a` is [T, K], `b` is [E, N, K] and `out` is [T, N], with the schemes and dtypes of scaled_mm().
/// `offsets` is [G + 1] and `expert_ids` is [G], as int32 or int64 on the same device, so a CUDA
/// graph can be replayed with new routing. Groups may be empty and need no padding. Ids may repeat
/// or come in any order, and an id of -1 writes zeros. Rows in no group are left untouched.
///
/// Offsets that decrease or are outside 0 to T, and ids outside -1 to E - 1, are errors, which are
/// deferred on a GPU (see check.hpp).
SPOTWELD_API void grouped_scaled_mm(const QuantizedView& a, const QuantizedView& b,
                                    const TensorView& offsets, const TensorView& expert_ids,
                                    const TensorView& out, Stream stream = nullptr);

}  // namespace spotweld
