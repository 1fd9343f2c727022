/* Quantized tensors, and outputs that may be quantized. A quantized tensor is a tensor of narrow
 * codes, with one scale for each block of its last two dimensions. quant.hpp has the rounding
 * rules and the byte layouts. */
#ifndef SPOTWELD_C_QUANT_H
#define SPOTWELD_C_QUANT_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

enum {
  SPOTWELD_SCHEME_POWER_OF_TWO = 1, /**< Rounds dynamic scales up to a power of two. */
  SPOTWELD_SCHEME_RECIPROCAL = 2,   /**< Computes codes as x * (1 / scale) instead of x / scale. */
  SPOTWELD_SCHEME_NO_AMAX_FLOOR = 4 /**< Makes an amax_floor of 0 mean 0, and not the default. */
};

/** How values are stored: the type of the codes, the block that shares a scale, and the scale's
 * type. A block size of 0 means the whole axis, and two of them mean one scale for the whole
 * tensor. With amax a block's largest magnitude and F the largest code, a dynamic FP8 scale is:
 *
 *   max(max(min(amax, upper_bound), amax_floor) / F, scale_floor) */
typedef struct SpotweldScheme {
  SpotweldDType dtype;
  SpotweldDType scale_dtype;
  int64_t block_rows;
  int64_t block_columns;
  uint32_t flags;    /**< Any of the SPOTWELD_SCHEME_ bits. */
  float upper_bound; /**< 0 stands for infinity. */
  float amax_floor;  /**< 0 stands for 1e-10. */
  float scale_floor; /**< For power-of-two scales, 0 stands for 1e-10. */
} SpotweldScheme;

/* Initializers for the usual schemes. */
/* clang-format off */
#define SPOTWELD_FP8_TENSOR {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT32, 0, 0, 0, 0, 0, 0}
#define SPOTWELD_FP8_ROW    {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT32, 1, 0, 0, 0, 0, 0}
#define SPOTWELD_FP8_GROUP  {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT32, 1, 128, 0, 0, 0, 0}
#define SPOTWELD_FP8_BLOCK  {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT32, 128, 128, 0, 0, 0, 0}
#define SPOTWELD_MXFP8      {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT8_E8M0, 1, 32, 0, 0, 0, 0}
#define SPOTWELD_NVFP4      {SPOTWELD_FLOAT4_E2M1X2, SPOTWELD_FLOAT8_E4M3, 1, 16, 0, 0, 0, 0}
/* clang-format on */

/** A quantized tensor of logical shape [..., rows, width], whose values are
 * `data * scale / global_scale`. */
typedef struct SpotweldQuantized {
  SpotweldTensor data; /**< The codes, of spotweld_data_shape, as scheme.dtype or uint8. */
  /** The scales, of spotweld_scale_shape, as scheme.scale_dtype. An MXFP8 or NVFP4 input may
   * instead have them unswizzled, as [..., rows, blocks in a row]. */
  SpotweldTensor scale;
  SpotweldScheme scheme;
  /** One float32 for NVFP4, and null for every other scheme. */
  const SpotweldTensor* global_scale;
} SpotweldQuantized;

/** The destination of a result. Set either `plain` alone, or `quantized` and optionally the members
 * after it. A quantized result has exactly the bytes that spotweld_quantize would make of the
 * plain one. */
typedef struct SpotweldOutput {
  const SpotweldTensor* plain;
  const SpotweldQuantized* quantized;
  /** Scales to use instead of deriving them from the values. They are copied to
   * quantized->scale. */
  const SpotweldTensor* static_scale;
  /** Room for the unquantized result, with the shape and dtype that `plain` would have. It is
   * needed if the operator's scratch query gives more than 0 bytes. */
  const SpotweldTensor* scratch;
} SpotweldOutput;

/** Sets `result` to the shape of the codes, in bytes, for a tensor of logical shape `shape`. */
SpotweldStatus spotweld_data_shape(const SpotweldShape* shape, const SpotweldScheme* scheme,
                                   SpotweldShape* result);
/** Sets `result` to the shape of the scales for a tensor of logical shape `shape`. */
SpotweldStatus spotweld_scale_shape(const SpotweldShape* shape, const SpotweldScheme* scheme,
                                    SpotweldShape* result);

/** Sets `bytes` to the size of the `out->scratch` that a norm or an activation needs for a result
 * of this shape and dtype. That is 0 unless dynamic scales span several rows. The tensors in `out`
 * need no memory yet. */
SpotweldStatus spotweld_output_scratch_bytes(const SpotweldShape* shape, SpotweldDType dtype,
                                             const SpotweldOutput* out, size_t* bytes);

/** Writes the NVFP4 global scale that suits x to `out`, which is one float32. */
SpotweldStatus spotweld_derive_global_scale(const SpotweldTensor* x, const SpotweldTensor* out,
                                            SpotweldStream stream);

/** Quantizes x, which is float32, float16 or bfloat16, into `out->quantized`. It needs no
 * scratch. */
SpotweldStatus spotweld_quantize(const SpotweldTensor* x, const SpotweldOutput* out,
                                 SpotweldStream stream);

/** Decodes q into `out`, which has the logical shape and is float32, float16 or bfloat16. */
SpotweldStatus spotweld_dequantize(const SpotweldQuantized* q, const SpotweldTensor* out,
                                   SpotweldStream stream);

/** Converts an FP8 tensor from E4M3 codes to E4M3FNUZ, keeping its values. `out` has the scheme of
 * q, but with E4M3FNUZ codes, and with float32 scales if those of q are float16. Its codes and its
 * scales may each be the same memory as those of q, if the elements have the same size. */
SpotweldStatus spotweld_to_e4m3fnuz(const SpotweldQuantized* q, const SpotweldQuantized* out,
                                    SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
