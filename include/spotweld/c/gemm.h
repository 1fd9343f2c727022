/* Matrix multiplication, fused with a bias, an activation and a residual. gemm.hpp describes the
 * accuracy, and which operands get the fast kernels.
 *
 * In every function that takes an `epilogue`, it is optional. A plain output may be the epilogue's
 * residual, and must not overlap any other input. */
#ifndef SPOTWELD_C_GEMM_H
#define SPOTWELD_C_GEMM_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"
#include "quant.h"

SPOTWELD_BEGIN_C_API

/** A matmul with at most this many rows reads the weight once, and gives each row the same bits as
 * a call with that row alone, if the operands are equally aligned. */
enum { SPOTWELD_MAX_SKINNY_ROWS = 16 };

typedef int32_t SpotweldActivation;
enum {
  SPOTWELD_ACTIVATION_NONE = 0,
  SPOTWELD_ACTIVATION_GELU = 1,
  SPOTWELD_ACTIVATION_TANH_GELU = 2,
  SPOTWELD_ACTIVATION_SILU = 3
};

/** The steps after a matmul: out = activation(product + bias) + residual. They are computed in
 * FP32, with one rounding at the end. Each is optional. */
typedef struct SpotweldEpilogue {
  const SpotweldTensor* bias; /**< [N]. */
  SpotweldActivation activation;
  const SpotweldTensor* residual; /**< Broadcasts against out in all but the last dimension. */
} SpotweldEpilogue;

/** Computes x @ weight^T, and applies the epilogue. x is [..., K], as float32, float16 or bfloat16,
 * and `weight` is [N, K] in the same dtype. `out` is [..., N]. The output, the bias and the
 * residual each have the dtype of x or float32. */
SpotweldStatus spotweld_linear(const SpotweldTensor* x, const SpotweldTensor* weight,
                               const SpotweldEpilogue* epilogue, const SpotweldTensor* out,
                               SpotweldStream stream);

/** Computes activation(gate) * up, where gate and up are the two halves of x @ weight^T. x is
 * [..., K], `weight` is [2N, K] with the gate's rows first, and `out` is [..., N]. All have one
 * dtype. `scratch` is a contiguous, 16-byte aligned vector of uint8. */
SpotweldStatus spotweld_gated_linear(const SpotweldTensor* x, const SpotweldTensor* weight,
                                     SpotweldActivation activation, const SpotweldTensor* out,
                                     const SpotweldTensor* scratch, SpotweldStream stream);

/** Sets `bytes` to the scratch that spotweld_gated_linear needs for these arguments, whose
 * alignment counts too. That is 0 where the matmul's own kernel applies the gate. */
SpotweldStatus spotweld_gated_linear_scratch_bytes(const SpotweldTensor* x,
                                                   const SpotweldTensor* weight,
                                                   const SpotweldTensor* out, SpotweldStream stream,
                                                   size_t* bytes);

/** Computes dequantize(a) @ dequantize(b)^T, and applies the epilogue. `a` is [..., K] and `b` is
 * [N, K]. Their blocks must be equally wide, unless one has a block width of 0. `out` is [..., N].
 * The output, the bias and the residual are each float32, float16 or bfloat16. */
SpotweldStatus spotweld_scaled_mm(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                  const SpotweldEpilogue* epilogue, const SpotweldTensor* out,
                                  SpotweldStream stream);

/** Runs spotweld_scaled_mm into `out->quantized`, which gets exactly the bytes that
 * spotweld_quantize would make of a plain output of `dtype`. */
SpotweldStatus spotweld_scaled_mm_quantized(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                            const SpotweldEpilogue* epilogue, SpotweldDType dtype,
                                            const SpotweldOutput* out, SpotweldStream stream);

/** Sets `bytes` to the size of the `out->scratch` that spotweld_scaled_mm_quantized needs for a
 * product of this shape, [..., N], and dtype. That is 0 for dynamic E4M3 or E5M2 blocks of 1 x
 * 128, which the matmul's own kernel writes. The tensors in `out` need no memory yet. */
SpotweldStatus spotweld_scaled_mm_scratch_bytes(const SpotweldShape* shape, SpotweldDType dtype,
                                                const SpotweldOutput* out, size_t* bytes);

/** The form of spotweld_gated_linear for quantized operands. `a` is [..., K], `b` is [2N, K] with
 * the gate's rows first, and `out` is [..., N]. The product is rounded to `dtype`, which is also
 * that of a plain `out`. `scratch` is a contiguous, 16-byte aligned vector of uint8. */
SpotweldStatus spotweld_gated_scaled_mm(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                        SpotweldActivation activation, SpotweldDType dtype,
                                        const SpotweldOutput* out, const SpotweldTensor* scratch,
                                        SpotweldStream stream);

/** Sets `bytes` to the scratch that spotweld_gated_scaled_mm needs for these arguments, whose
 * alignment counts too. That is 0 where the matmul's own kernel applies the gate. */
SpotweldStatus spotweld_gated_scaled_mm_scratch_bytes(const SpotweldQuantized* a,
                                                      const SpotweldQuantized* b,
                                                      SpotweldDType dtype,
                                                      const SpotweldOutput* out,
                                                      SpotweldStream stream, size_t* bytes);

/** For each group g, multiplies the rows of `a` from offsets[g] up to offsets[g + 1] by the weight
 * b[expert_ids[g]], into the same rows of `out`.
 *
 * `a` is [T, K], `b` is [E, N, K] and `out` is [T, N]. `offsets` is [G + 1] and `expert_ids` is
 * [G], as int32 or int64. An id of -1 writes zeros, and rows in no group are left untouched.
 * Offsets that decrease or are outside 0 to T, and ids outside -1 to E - 1, are errors (see
 * spotweld_check). */
SpotweldStatus spotweld_grouped_scaled_mm(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                          const SpotweldTensor* offsets,
                                          const SpotweldTensor* expert_ids,
                                          const SpotweldTensor* out, SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
