/* What all of the C API shares: statuses, devices and tensor views. spotweld.h has the rules. */
#ifndef SPOTWELD_C_BASE_H
#define SPOTWELD_C_BASE_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stddef.h>
#include <stdint.h>

/* clang-format off */
#ifdef __cplusplus
#define SPOTWELD_BEGIN_C_API extern "C" { _Pragma("GCC visibility push(default)")
#define SPOTWELD_END_C_API _Pragma("GCC visibility pop") }
#else
#define SPOTWELD_BEGIN_C_API _Pragma("GCC visibility push(default)")
#define SPOTWELD_END_C_API _Pragma("GCC visibility pop")
#endif
/* clang-format on */

SPOTWELD_BEGIN_C_API

/* Errors */

/** One of the values below, or of those that later releases add. All but 0 are failures. */
typedef int32_t SpotweldStatus;
enum {
  SPOTWELD_OK = 0,
  SPOTWELD_ERROR_INVALID_ARGUMENT = 1, /**< A bad size, pointer, scalar, index or overlap. */
  SPOTWELD_ERROR_DEVICE = 2,           /**< CUDA failed, or the build has no code for the device. */
  SPOTWELD_ERROR_INTERNAL = 3          /**< Anything else, such as no host memory. */
};

/** Why this thread's latest failed call failed, or "" if none has. Its next failure replaces the
 * text, which lasts for as long as the thread. */
const char* spotweld_last_error(void);

/* Devices */

enum { SPOTWELD_DEVICE_CPU = 0, SPOTWELD_DEVICE_CUDA = 1 };

typedef struct SpotweldDevice {
  int32_t kind;  /**< SPOTWELD_DEVICE_CPU or SPOTWELD_DEVICE_CUDA. */
  int32_t index; /**< Which GPU. The CPU ignores it. */
} SpotweldDevice;

/** A cudaStream_t. Null is CUDA's default stream. Calls on the CPU ignore it, and finish before
 * they return. */
typedef struct CUstream_st* SpotweldStream;

/** Waits for the stream, and fails with SPOTWELD_ERROR_INVALID_ARGUMENT if a kernel has met a bad
 * value inside a tensor: an index out of range, or a row with no token to draw. Any later call
 * with tensors on a GPU fails with that error too, in place of running. */
SpotweldStatus spotweld_check(SpotweldDevice device, SpotweldStream stream);

/* The build */

/** The library owns it, and later releases add members only at the end. */
typedef struct SpotweldBuildInfo {
  const char* version; /**< Such as "0.4.0". */
  const char* compiler;
  const char* cuda_version; /**< "" in a CPU-only build. */
  const char* cuda_archs;   /**< Space-separated, such as "80 90a". */
} SpotweldBuildInfo;

const SpotweldBuildInfo* spotweld_build_info(void);

/** The back end that operators use on a device: "avx512", "avx2" or "baseline" on the CPU, and
 * "tuned" or "portable" on a GPU. It fails for a GPU that this build cannot run on. */
SpotweldStatus spotweld_backend_name(SpotweldDevice device, const char** name);

/* Tensors */

typedef int32_t SpotweldDType;
enum {
  SPOTWELD_FLOAT32 = 0,
  SPOTWELD_FLOAT16 = 1,
  SPOTWELD_BFLOAT16 = 2,
  SPOTWELD_FLOAT8_E4M3 = 3,   /**< E4M3FN: largest value 448, no infinity. */
  SPOTWELD_FLOAT8_E8M0 = 4,   /**< Byte b is 2^(b - 127); 255 is NaN. */
  SPOTWELD_FLOAT4_E2M1X2 = 5, /**< Two E2M1 values in a byte, the even one in the low nibble. */
  SPOTWELD_UINT8 = 6,
  SPOTWELD_INT32 = 7,
  SPOTWELD_INT64 = 8,
  SPOTWELD_BOOL = 9,             /**< A byte, where anything but zero is true. */
  SPOTWELD_FLOAT8_E4M3FNUZ = 10, /**< Largest value 240; no infinity, no -0, and 0x80 is NaN. */
  SPOTWELD_FLOAT8_E5M2 = 11      /**< Largest finite value 57344. */
};

/** PyTorch's name for the type, such as "bfloat16", or "an unknown dtype". */
const char* spotweld_name_of(SpotweldDType dtype);

enum { SPOTWELD_MAX_RANK = 16 };

typedef struct SpotweldShape {
  int32_t rank;
  int64_t sizes[SPOTWELD_MAX_RANK]; /**< Outermost first. Those past `rank` are not read. */
} SpotweldShape;

/** A view of memory that the caller owns. Inputs are never written through it. */
typedef struct SpotweldTensor {
  void* data; /**< On `device`. It needs only the alignment of one element. */
  SpotweldDType dtype;
  SpotweldDevice device;
  SpotweldShape shape;
  /** One for each dimension, in host memory. They count elements, and may be zero or negative. Null
   * means row-major with no gaps. */
  const int64_t* strides;
} SpotweldTensor;

/** The bytes of a tensor with no gaps. */
SpotweldStatus spotweld_tensor_bytes(const SpotweldShape* shape, SpotweldDType dtype,
                                     size_t* bytes);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
