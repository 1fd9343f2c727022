/* Normalization over the last dimension. norm.hpp has the full contracts.
 *
 * x is [..., H], as float32, float16 or bfloat16. Weights and biases are [H], in that dtype or
 * float32. A plain output is like x, and may be x or the residual. */
#ifndef SPOTWELD_C_NORM_H
#define SPOTWELD_C_NORM_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"
#include "quant.h"

SPOTWELD_BEGIN_C_API

/** out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset). An offset of 1 is Gemma's form. */
SpotweldStatus spotweld_rmsnorm(const SpotweldTensor* x, const SpotweldTensor* weight, float eps,
                                float weight_offset, const SpotweldOutput* out,
                                SpotweldStream stream);

/** out = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias. `bias` is optional. */
SpotweldStatus spotweld_layernorm(const SpotweldTensor* x, const SpotweldTensor* weight,
                                  const SpotweldTensor* bias, float eps, const SpotweldOutput* out,
                                  SpotweldStream stream);

/** Write x + residual to `residual_out`, and the norm of that sum, before rounding, to `out`. */
SpotweldStatus spotweld_add_rmsnorm(const SpotweldTensor* x, const SpotweldTensor* residual,
                                    const SpotweldTensor* weight, float eps, float weight_offset,
                                    const SpotweldTensor* residual_out, const SpotweldOutput* out,
                                    SpotweldStream stream);
SpotweldStatus spotweld_add_layernorm(const SpotweldTensor* x, const SpotweldTensor* residual,
                                      const SpotweldTensor* weight, const SpotweldTensor* bias,
                                      float eps, const SpotweldTensor* residual_out,
                                      const SpotweldOutput* out, SpotweldStream stream);

/** r = residual + x * (gate + gate_bias) * input_scale, in FP32. All but x are optional.
 * Beside [B, S, H], a gate of [B, H] is refused as ambiguous even if B equals S. */
typedef struct SpotweldResidualSum {
  const SpotweldTensor* x;
  const SpotweldTensor* residual;    /**< Like x. */
  const SpotweldTensor* gate;        /**< Broadcasts against x in all but the last dimension. */
  const SpotweldTensor* gate_bias;   /**< [H]. Needs `gate`. */
  const SpotweldTensor* input_scale; /**< One float32. */
} SpotweldResidualSum;

/** y = (n * weight + bias) * (1 + scale + scale_bias) + shift + shift_bias, for a normalized row n.
 * All are optional. `scale` and `shift` broadcast as a gate does, and the rest are [H]. */
typedef struct SpotweldModulation {
  const SpotweldTensor* weight;
  const SpotweldTensor* bias;
  const SpotweldTensor* scale;
  const SpotweldTensor* scale_bias;
  const SpotweldTensor* shift;
  const SpotweldTensor* shift_bias;
} SpotweldModulation;

/** Writes r to `residual_out`, and the modulated LayerNorm of r to `out`. `modulation` and
 * `residual_out` are optional. */
SpotweldStatus spotweld_modulated_layernorm(const SpotweldResidualSum* sum,
                                            const SpotweldModulation* modulation, float eps,
                                            const SpotweldTensor* residual_out,
                                            const SpotweldOutput* out, SpotweldStream stream);

/** Writes r to `out`. */
SpotweldStatus spotweld_gated_residual(const SpotweldResidualSum* sum, const SpotweldTensor* out,
                                       SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
