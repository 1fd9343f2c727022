/* Activations and softmax. activation.hpp and softmax.hpp have the full contracts.
 *
 * x is float32, float16 or bfloat16, and a plain output has its dtype. A negative `dim` counts from
 * the end. */
#ifndef SPOTWELD_C_ACTIVATION_H
#define SPOTWELD_C_ACTIVATION_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"
#include "quant.h"

SPOTWELD_BEGIN_C_API

typedef int32_t SpotweldGeluForm;
enum {
  SPOTWELD_GELU_EXACT = 0, /**< x / 2 * (1 + erf(x / sqrt(2))) */
  SPOTWELD_GELU_TANH = 1   /**< x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) */
};

/** GELU of each element. `out` may be x. */
SpotweldStatus spotweld_gelu(const SpotweldTensor* x, SpotweldGeluForm form,
                             const SpotweldOutput* out, SpotweldStream stream);

/** gate * sigmoid(gate) * up, where gate is the first half of x along `dim` and up the second. */
SpotweldStatus spotweld_swiglu(const SpotweldTensor* x, int64_t dim, const SpotweldOutput* out,
                               SpotweldStream stream);

/** GELU(gate) * up, likewise. */
SpotweldStatus spotweld_geglu(const SpotweldTensor* x, int64_t dim, SpotweldGeluForm form,
                              const SpotweldOutput* out, SpotweldStream stream);

/** exp(x - max) / sum along `dim`. `out` may be x. `mask` is optional, and broadcasts to x: a bool
 * one keeps the elements where it is true, and one of reals is added. */
SpotweldStatus spotweld_softmax(const SpotweldTensor* x, int64_t dim, const SpotweldTensor* mask,
                                const SpotweldTensor* out, SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
