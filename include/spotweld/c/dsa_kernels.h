/* The DSA kernel table: the projection, norm and latent-write kernels of a DSA layer, for an
 * engine that works with raw pointers instead of tensor views. Each kernel is both a member of
 * SpotweldDsaKernels and an exported function, for languages that cannot call a function pointer.
 *
 * Pointers are to the device's memory. Matrices are row-major with no gaps, and are bfloat16
 * unless the pointer is to float. Each matmul computes c = a b^T, where a is [m, k] and b is
 * [n, k]. It accumulates in FP32, and rounds once if c is bfloat16. Its error messages call a `x`,
 * b `weight` and c `out`. */
#ifndef SPOTWELD_C_DSA_KERNELS_H
#define SPOTWELD_C_DSA_KERNELS_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"

SPOTWELD_BEGIN_C_API

/** The largest m that spotweld_dsa_gemv_batchm takes. */
enum { SPOTWELD_DSA_MAX_BATCH_ROWS = 16 };

/** The tiled matmul, for any m. Its rows may differ from gemv's in their last bits. */
SpotweldStatus spotweld_dsa_gemm(SpotweldDevice device, const void* a, const void* b, void* c,
                                 uint32_t m, uint32_t n, uint32_t k, SpotweldStream stream);
SpotweldStatus spotweld_dsa_gemm_f32(SpotweldDevice device, const void* a, const void* b, float* c,
                                     uint32_t m, uint32_t n, uint32_t k, SpotweldStream stream);

/** The matmul for m = 1. */
SpotweldStatus spotweld_dsa_gemv(SpotweldDevice device, const void* a, const void* b, void* c,
                                 uint32_t n, uint32_t k, SpotweldStream stream);
SpotweldStatus spotweld_dsa_gemv_f32(SpotweldDevice device, const void* a, const void* b, float* c,
                                     uint32_t n, uint32_t k, SpotweldStream stream);

/** The matmul for up to 16 rows, in one pass over b. Row i of c starts at element i * out_stride,
 * and out_stride must be at least n. Each row gets the same bits as from gemv if the rows are
 * equally aligned, as they are when k is a multiple of 8. */
SpotweldStatus spotweld_dsa_gemv_batchm(SpotweldDevice device, const void* a, const void* b,
                                        void* c, uint32_t m, uint32_t n, uint32_t k,
                                        uint32_t out_stride, SpotweldStream stream);

/** Computes out = x / sqrt(mean(x^2) + eps) * weight, along each row. `out` may be x. */
SpotweldStatus spotweld_dsa_rms_norm(SpotweldDevice device, const void* x, const void* weight,
                                     void* out, uint32_t rows, uint32_t width, float eps,
                                     SpotweldStream stream);

/** Writes e4m3(rms_norm(kv[t]) * inv_scale), straight from FP32, to entry slots[t] of a cache that
 * has `cache_slots` entries of `width` bytes. A negative slot writes nothing. A slot past the end
 * of the cache is an error (see spotweld_check). */
SpotweldStatus spotweld_dsa_latent_write(SpotweldDevice device, const void* kv, const void* weight,
                                         void* cache, const int64_t* slots, uint32_t tokens,
                                         uint32_t cache_slots, uint32_t width, float eps,
                                         float inv_scale, SpotweldStream stream);

/** The kernels of one device. The table owns nothing, so you may copy it, use it from any thread,
 * and clear or replace members in your copy. Later releases add members only at the end. */
typedef struct SpotweldDsaKernels {
  size_t size;           /**< The bytes of this struct that the library filled in. */
  SpotweldDevice device; /**< Pass this as each kernel's first argument. */

  SpotweldStatus (*gemm)(SpotweldDevice device, const void* a, const void* b, void* c, uint32_t m,
                         uint32_t n, uint32_t k, SpotweldStream stream);
  SpotweldStatus (*gemm_f32)(SpotweldDevice device, const void* a, const void* b, float* c,
                             uint32_t m, uint32_t n, uint32_t k, SpotweldStream stream);
  SpotweldStatus (*gemv)(SpotweldDevice device, const void* a, const void* b, void* c, uint32_t n,
                         uint32_t k, SpotweldStream stream);
  /** This kernel is optional, and may be null. */
  SpotweldStatus (*gemv_f32)(SpotweldDevice device, const void* a, const void* b, float* c,
                             uint32_t n, uint32_t k, SpotweldStream stream);
  /** This kernel is optional, and may be null. */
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

/** Fills in `kernels` for a device. Pass sizeof(SpotweldDsaKernels) as `size`: the library writes
 * no more than that, and sets members that it does not know to null. Fails with
 * SPOTWELD_ERROR_DEVICE if a required kernel is missing, as all are on a device that the build has
 * no code for. */
SpotweldStatus spotweld_dsa_kernels_resolve(SpotweldDevice device, SpotweldDsaKernels* kernels,
                                            size_t size);

/** Computes c = a b^T with gemv for one row, gemv_batchm for 2 to 16 rows, and gemm for more. It
 * falls back on gemm if the preferred member of `kernels` is null. The first call in a process
 * that has several rows and no gemv_batchm prints a warning on stderr. */
SpotweldStatus spotweld_dsa_dense_mm_bf16(const SpotweldDsaKernels* kernels, const void* a,
                                          const void* b, void* c, uint32_t m, uint32_t n,
                                          uint32_t k, SpotweldStream stream);

/** Computes c = a b^T into float32. For up to 16 rows it calls gemv_f32 on each row. For more rows,
 * or if gemv_f32 is null, it calls gemm_f32. */
SpotweldStatus spotweld_dsa_dense_mm_bf16_f32out(const SpotweldDsaKernels* kernels, const void* a,
                                                 const void* b, float* c, uint32_t m, uint32_t n,
                                                 uint32_t k, SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
