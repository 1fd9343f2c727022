/* RMSNorm and LayerNorm over the last dimension. norm.hpp has the details of the arithmetic.
 *
 * In every function, x is [..., H] as float32, float16 or bfloat16, and `eps` must be finite and
 * not negative. Weights and biases are [H], in the dtype of x or float32. A residual and a plain
 * output have the shape and dtype of x. Each plain output may be x or the residual. */
#ifndef SPOTWELD_C_NORM_H
#define SPOTWELD_C_NORM_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"
#include "quant.h"

SPOTWELD_BEGIN_C_API

/** Computes out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset). A `weight_offset` of 1
 * gives Gemma's norm. */
SpotweldStatus spotweld_rmsnorm(const SpotweldTensor* x, const SpotweldTensor* weight, float eps,
                                float weight_offset, const SpotweldOutput* out,
                                SpotweldStream stream);

/** Computes out = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias. `bias` is optional. */
SpotweldStatus spotweld_layernorm(const SpotweldTensor* x, const SpotweldTensor* weight,
                                  const SpotweldTensor* bias, float eps, const SpotweldOutput* out,
                                  SpotweldStream stream);

/** Writes x + residual to `residual_out`, and the RMSNorm of the unrounded sum to `out`. */
SpotweldStatus spotweld_add_rmsnorm(const SpotweldTensor* x, const SpotweldTensor* residual,
                                    const SpotweldTensor* weight, float eps, float weight_offset,
                                    const SpotweldTensor* residual_out, const SpotweldOutput* out,
                                    SpotweldStream stream);
/** Writes x + residual to `residual_out`, and the LayerNorm of the unrounded sum to `out`. `bias`
 * is optional. */
SpotweldStatus spotweld_add_layernorm(const SpotweldTensor* x, const SpotweldTensor* residual,
                                      const SpotweldTensor* weight, const SpotweldTensor* bias,
                                      float eps, const SpotweldTensor* residual_out,
                                      const SpotweldOutput* out, SpotweldStream stream);

/** The terms of r = residual + x * (gate + gate_bias) * input_scale, which is computed in FP32. All
 * but x are optional.
 *
 * For an x of [B, S, H], pass a gate of [B, 1, H] for each batch item, or [1, S, H] for each
 * token. [B, H] is refused as ambiguous, even if B equals S. */
typedef struct SpotweldResidualSum {
  const SpotweldTensor* x;
  const SpotweldTensor* residual;    /**< Has the shape and dtype of x. */
  const SpotweldTensor* gate;        /**< Broadcasts against x in all but the last dimension. */
  const SpotweldTensor* gate_bias;   /**< [H]. It requires `gate`. */
  const SpotweldTensor* input_scale; /**< One float32. */
} SpotweldResidualSum;

/** The terms of y = (n * weight + bias) * (1 + scale + scale_bias) + shift + shift_bias, where n is
 * a normalized row. All are optional, but `scale_bias` requires `scale`, and `shift_bias` requires
 * `shift`. `scale` and `shift` broadcast as a gate does, and the others are [H]. */
typedef struct SpotweldModulation {
  const SpotweldTensor* weight;
  const SpotweldTensor* bias;
  const SpotweldTensor* scale;
  const SpotweldTensor* scale_bias;
  const SpotweldTensor* shift;
  const SpotweldTensor* shift_bias;
} SpotweldModulation;

/** Writes r (see SpotweldResidualSum) to `residual_out`, and the modulated LayerNorm of r to `out`.
 * `modulation` and `residual_out` are optional. */
SpotweldStatus spotweld_modulated_layernorm(const SpotweldResidualSum* sum,
                                            const SpotweldModulation* modulation, float eps,
                                            const SpotweldTensor* residual_out,
                                            const SpotweldOutput* out, SpotweldStream stream);

/** Writes r (see SpotweldResidualSum) to `out`, with no norm. */
SpotweldStatus spotweld_gated_residual(const SpotweldResidualSum* sum, const SpotweldTensor* out,
                                       SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
