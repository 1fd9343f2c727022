/* Matrix multiplication, fused with the steps after it. gemm.hpp has the full contracts.
 *
 * `epilogue` is optional. A plain output may be the residual, and overlaps nothing else. */
#ifndef SPOTWELD_C_GEMM_H
#define SPOTWELD_C_GEMM_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"
#include "quant.h"

SPOTWELD_BEGIN_C_API

/** A call with at most this many rows reads the weight once, and gives each row the bits that it
 * gets alone. */
enum { SPOTWELD_MAX_SKINNY_ROWS = 16 };

typedef int32_t SpotweldActivation;
enum {
  SPOTWELD_ACTIVATION_NONE = 0,
  SPOTWELD_ACTIVATION_GELU = 1,
  SPOTWELD_ACTIVATION_TANH_GELU = 2,
  SPOTWELD_ACTIVATION_SILU = 3
};

/** out = activation(product + bias) + residual, in FP32 with one rounding. All are optional. */
typedef struct SpotweldEpilogue {
  const SpotweldTensor* bias; /**< [N]. */
  SpotweldActivation activation;
  const SpotweldTensor* residual; /**< Broadcasts against out in all but the last dimension. */
} SpotweldEpilogue;

/** The product is x @ weight^T, for x of [..., K] and a weight of [N, K] in the same dtype. `out`
 * is [..., N], in that dtype or float32. */
SpotweldStatus spotweld_linear(const SpotweldTensor* x, const SpotweldTensor* weight,
                               const SpotweldEpilogue* epilogue, const SpotweldTensor* out,
                               SpotweldStream stream);

/** The same for quantized a, [..., K], and b, [N, K]. Their blocks are equally wide, or one has a
 * width of 0. `out` is float32, float16 or bfloat16. */
SpotweldStatus spotweld_scaled_mm(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                  const SpotweldEpilogue* epilogue, const SpotweldTensor* out,
                                  SpotweldStream stream);

/** Writes to `out->quantized` the bytes of spotweld_quantize applied to an output of `dtype`. */
SpotweldStatus spotweld_scaled_mm_quantized(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                            const SpotweldEpilogue* epilogue, SpotweldDType dtype,
                                            const SpotweldOutput* out, SpotweldStream stream);

/** The bytes of `out->scratch` that it needs for a product of this shape, [..., N], and dtype, or 0
 * if its own kernel can quantize. The tensors in `out` need no memory yet. */
SpotweldStatus spotweld_scaled_mm_scratch_bytes(const SpotweldShape* shape, SpotweldDType dtype,
                                                const SpotweldOutput* out, size_t* bytes);

/** Multiplies rows offsets[g] to offsets[g + 1] of a, [T, K], by matrix expert_ids[g] of b,
 * [E, N, K], into those of `out`, [T, N]. Id -1 writes zeros. Rows in no group are untouched. */
SpotweldStatus spotweld_grouped_scaled_mm(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                          const SpotweldTensor* offsets,
                                          const SpotweldTensor* expert_ids,
                                          const SpotweldTensor* out, SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
