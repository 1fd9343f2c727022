/* The kernels of a DSA layer, for an engine that deals in raw pointers.
 *
 * Pointers are to the device's memory. Matrices are row-major with no gaps, and bfloat16 unless
 * their pointer is to float. Each product is c[m, n] = sum over k of a[m, k] * b[n, k], in FP32,
 * with one rounding if c is bfloat16. */
#ifndef SPOTWELD_C_DSA_KERNELS_H
#define SPOTWELD_C_DSA_KERNELS_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

/** The most rows that spotweld_dsa_gemv_batchm takes. */
enum { SPOTWELD_DSA_MAX_BATCH_ROWS = 16 };

/** The tile kernel. Its rows need not have the bits of gemv's. */
SpotweldStatus spotweld_dsa_gemm(SpotweldDevice device, const void* a, const void* b, void* c,
                                 uint32_t m, uint32_t n, uint32_t k, SpotweldStream stream);
SpotweldStatus spotweld_dsa_gemm_f32(SpotweldDevice device, const void* a, const void* b, float* c,
                                     uint32_t m, uint32_t n, uint32_t k, SpotweldStream stream);

/** For one row. */
SpotweldStatus spotweld_dsa_gemv(SpotweldDevice device, const void* a, const void* b, void* c,
                                 uint32_t n, uint32_t k, SpotweldStream stream);
SpotweldStatus spotweld_dsa_gemv_f32(SpotweldDevice device, const void* a, const void* b, float* c,
                                     uint32_t n, uint32_t k, SpotweldStream stream);

/** Row i of c starts at element i * out_stride. It reads b once, and gives each row the bits that
 * gemv does, if the rows are aligned alike. */
SpotweldStatus spotweld_dsa_gemv_batchm(SpotweldDevice device, const void* a, const void* b,
                                        void* c, uint32_t m, uint32_t n, uint32_t k,
                                        uint32_t out_stride, SpotweldStream stream);

/** out = x / sqrt(mean(x^2) + eps) * weight, along each row. `out` may be x. */
SpotweldStatus spotweld_dsa_rms_norm(SpotweldDevice device, const void* x, const void* weight,
                                     void* out, uint32_t rows, uint32_t width, float eps,
                                     SpotweldStream stream);

/** Writes e4m3(rms_norm(kv[t]) * inv_scale), straight from FP32, to entry slots[t] of a cache of
 * `cache_slots` entries of `width` bytes. A negative slot writes nothing. One past the cache is an
 * error. On a GPU see spotweld_check. */
SpotweldStatus spotweld_dsa_latent_write(SpotweldDevice device, const void* kv, const void* weight,
                                         void* cache, const int64_t* slots, uint32_t tokens,
                                         uint32_t cache_slots, uint32_t width, float eps,
                                         float inv_scale, SpotweldStream stream);

/** Those functions, as found for one device. It owns nothing, and may be copied. Later releases add
 * members only at the end. */
typedef struct SpotweldDsaKernels {
  size_t size;           /**< The bytes of this struct that the library filled in. */
  SpotweldDevice device; /**< The first argument of each. */

  SpotweldStatus (*gemm)(SpotweldDevice device, const void* a, const void* b, void* c, uint32_t m,
                         uint32_t n, uint32_t k, SpotweldStream stream);
  SpotweldStatus (*gemm_f32)(SpotweldDevice device, const void* a, const void* b, float* c,
                             uint32_t m, uint32_t n, uint32_t k, SpotweldStream stream);
  SpotweldStatus (*gemv)(SpotweldDevice device, const void* a, const void* b, void* c, uint32_t n,
                         uint32_t k, SpotweldStream stream);
  /** Optional: it may be null. */
  SpotweldStatus (*gemv_f32)(SpotweldDevice device, const void* a, const void* b, float* c,
                             uint32_t n, uint32_t k, SpotweldStream stream);
  /** Optional. */
  SpotweldStatus (*gemv_batchm)(SpotweldDevice device, const void* a, const void* b, void* c,
                                uint32_t m, uint32_t n, uint32_t k, uint32_t out_stride,
                                SpotweldStream stream);
  SpotweldStatus (*rms_norm)(SpotweldDevice device, const void* x, const void* weight, void* out,
                             uint32_t rows, uint32_t width, float eps, SpotweldStream stream);
  SpotweldStatus (*latent_write)(SpotweldDevice device, const void* kv, const void* weight,
                                 void* cache, const int64_t* slots, uint32_t tokens,
                                 uint32_t cache_slots, uint32_t width, float eps, float inv_scale,
                                 SpotweldStream stream);
} SpotweldDsaKernels;

/** Fills in `kernels`. Pass sizeof(SpotweldDsaKernels) as `size`, and it writes no more than that.
 * Members that this library does not know become null. It fails with SPOTWELD_ERROR_DEVICE if a
 * kernel that is not optional is missing, as all are on a device that the build has no code for. */
SpotweldStatus spotweld_dsa_kernels_resolve(SpotweldDevice device, SpotweldDsaKernels* kernels,
                                            size_t size);

/** The product by the best of `kernels` that is not null: gemv for one row, gemv_batchm for 2 to
 * 16, or else gemm. The first time in a process that gemv_batchm is missed, it warns on stderr. */
SpotweldStatus spotweld_dsa_dense_mm_bf16(const SpotweldDsaKernels* kernels, const void* a,
                                          const void* b, void* c, uint32_t m, uint32_t n,
                                          uint32_t k, SpotweldStream stream);

/** Likewise: gemv_f32 for each of up to 16 rows, or else gemm_f32. */
SpotweldStatus spotweld_dsa_dense_mm_bf16_f32out(const SpotweldDsaKernels* kernels, const void* a,
                                                 const void* b, float* c, uint32_t m, uint32_t n,
                                                 uint32_t k, SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
