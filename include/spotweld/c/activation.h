/* Activations and softmax. activation.hpp and softmax.hpp have the details of the arithmetic.
 *
 * In every function, x is float32, float16 or bfloat16, and a plain output has the same dtype. A
 * negative `dim` counts from the end. */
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

/** Computes the GELU of each element. `out` has the shape of x, and a plain one may be x. */
SpotweldStatus spotweld_gelu(const SpotweldTensor* x, SpotweldGeluForm form,
                             const SpotweldOutput* out, SpotweldStream stream);

/** Computes out = gate * sigmoid(gate) * up, where gate is the first half of x along `dim` and up
 * is the second half. That size of x must be even, and `out` has the shape of one half. */
SpotweldStatus spotweld_swiglu(const SpotweldTensor* x, int64_t dim, const SpotweldOutput* out,
                               SpotweldStream stream);

/** Computes out = GELU(gate) * up, with the halves and shapes of spotweld_swiglu. */
SpotweldStatus spotweld_geglu(const SpotweldTensor* x, int64_t dim, SpotweldGeluForm form,
                              const SpotweldOutput* out, SpotweldStream stream);

/** Computes the softmax of x along `dim`. `out` has the shape of x, and may be x.
 *
 * `mask` is optional, and broadcasts to x. A bool mask keeps the elements where it is true. A mask
 * of float32, or of the dtype of x, is added to x. A fully masked row gives zeros. */
SpotweldStatus spotweld_softmax(const SpotweldTensor* x, int64_t dim, const SpotweldTensor* mask,
                                const SpotweldTensor* out, SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
