/* Quantized tensors, and outputs that may be quantized. quant.hpp has the full contracts. */
#ifndef SPOTWELD_C_QUANT_H
#define SPOTWELD_C_QUANT_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

enum {
  SPOTWELD_SCHEME_POWER_OF_TWO = 1, /**< Rounds dynamic scales up to one. E8M0 scales always are. */
  SPOTWELD_SCHEME_RECIPROCAL = 2,   /**< Codes come from x * (1 / scale) and not x / scale. */
  SPOTWELD_SCHEME_NO_AMAX_FLOOR = 4 /**< An amax_floor of 0 means 0. */
};

/** How values are stored. With F the largest code, an FP8 block's dynamic scale is
 * max(max(min(amax, upper_bound), amax_floor) / F, scale_floor). */
typedef struct SpotweldScheme {
  SpotweldDType dtype;
  SpotweldDType scale_dtype;
  int64_t block_rows;    /**< The block that shares one scale. 0 means the whole axis, */
  int64_t block_columns; /**< and two of them mean one scale for the whole tensor. */
  uint32_t flags;        /**< SPOTWELD_SCHEME_* bits. */
  float upper_bound;     /**< 0 stands for infinity. */
  float amax_floor;      /**< 0 stands for 1e-10. */
  float scale_floor;     /**< For powers of two, 0 stands for 1e-10. */
} SpotweldScheme;

/* Initializers of a SpotweldScheme. */
/* clang-format off */
#define SPOTWELD_FP8_TENSOR {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT32, 0, 0, 0, 0, 0, 0}
#define SPOTWELD_FP8_ROW    {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT32, 1, 0, 0, 0, 0, 0}
#define SPOTWELD_FP8_GROUP  {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT32, 1, 128, 0, 0, 0, 0}
#define SPOTWELD_FP8_BLOCK  {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT32, 128, 128, 0, 0, 0, 0}
#define SPOTWELD_MXFP8      {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT8_E8M0, 1, 32, 0, 0, 0, 0}
#define SPOTWELD_NVFP4      {SPOTWELD_FLOAT4_E2M1X2, SPOTWELD_FLOAT8_E4M3, 1, 16, 0, 0, 0, 0}
/* clang-format on */

/** A quantized [..., rows, width] tensor. A value is data * scale / global_scale. */
typedef struct SpotweldQuantized {
  SpotweldTensor data; /**< Of spotweld_data_shape, as scheme.dtype or uint8. */
  /** Of spotweld_scale_shape, as scheme.scale_dtype. An MXFP8 or NVFP4 input may also have them
   * unswizzled, as [..., rows, blocks]. */
  SpotweldTensor scale;
  SpotweldScheme scheme;
  /** One float32 for NVFP4, and null for every other scheme. */
  const SpotweldTensor* global_scale;
} SpotweldQuantized;

/** Where an operator puts a result. Give `plain` alone, or `quantized` with any of the rest. A
 * quantized result has exactly the bytes of spotweld_quantize applied to the plain one. */
typedef struct SpotweldOutput {
  const SpotweldTensor* plain;
  const SpotweldQuantized* quantized;
  /** Scales to use instead of deriving them. They are copied to quantized->scale. */
  const SpotweldTensor* static_scale;
  /** Room for the plain result, if the operator's scratch query asks for it: any tensor that the
   * operator would take as `plain`. */
  const SpotweldTensor* scratch;
} SpotweldOutput;

/** The shapes of the two parts of a quantized tensor whose logical shape is `shape`. */
SpotweldStatus spotweld_data_shape(const SpotweldShape* shape, const SpotweldScheme* scheme,
                                   SpotweldShape* result);
SpotweldStatus spotweld_scale_shape(const SpotweldShape* shape, const SpotweldScheme* scheme,
                                    SpotweldShape* result);

/** The bytes of `out->scratch` that a norm or an activation needs for a result of this shape and
 * dtype, or 0 if it needs none. The tensors in `out` need no memory yet. */
SpotweldStatus spotweld_output_scratch_bytes(const SpotweldShape* shape, SpotweldDType dtype,
                                             const SpotweldOutput* out, size_t* bytes);

/** Writes the NVFP4 global scale that suits x to `out`, which is one float32. */
SpotweldStatus spotweld_derive_global_scale(const SpotweldTensor* x, const SpotweldTensor* out,
                                            SpotweldStream stream);

/** Quantizes x into `out->quantized`, in blocks of its last two dimensions. It needs no scratch. */
SpotweldStatus spotweld_quantize(const SpotweldTensor* x, const SpotweldOutput* out,
                                 SpotweldStream stream);

/** Decodes q into `out`, whose shape is the logical one. */
SpotweldStatus spotweld_dequantize(const SpotweldQuantized* q, const SpotweldTensor* out,
                                   SpotweldStream stream);

/** Writes the values of a tensor of E4M3 codes to `out`, whose scheme differs in having E4M3FNUZ,
 * and float32 scales in place of float16 ones. Each part of `out` may be the same memory as that of
 * q, if its elements have the same size. */
SpotweldStatus spotweld_to_e4m3fnuz(const SpotweldQuantized* q, const SpotweldQuantized* out,
                                    SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
