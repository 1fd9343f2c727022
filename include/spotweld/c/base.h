/* The types that the whole C API shares: statuses, devices and tensor views. spotweld.h states the
 * rules that all functions follow. */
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

/** The result of a call. On a GPU, SPOTWELD_OK means that the work is queued on the stream. Later
 * releases may add values, so treat anything but 0 as a failure. */
typedef int32_t SpotweldStatus;
enum {
  SPOTWELD_OK = 0,
  SPOTWELD_ERROR_INVALID_ARGUMENT = 1, /**< A bad size, dtype, pointer, value or overlap. */
  SPOTWELD_ERROR_DEVICE = 2,           /**< CUDA failed, or the build has no code for the device. */
  SPOTWELD_ERROR_INTERNAL = 3          /**< Anything else, such as running out of host memory. */
};

/** Returns the message of the calling thread's latest failure, or "" if it has had none. A
 * successful call leaves the message alone. The text is valid until the thread's next failure or
 * its exit. In Go, hold runtime.LockOSThread across the call and this query. */
const char* spotweld_last_error(void);

/* Devices */

enum { SPOTWELD_DEVICE_CPU = 0, SPOTWELD_DEVICE_CUDA = 1 };

typedef struct SpotweldDevice {
  int32_t kind;  /**< SPOTWELD_DEVICE_CPU or SPOTWELD_DEVICE_CUDA. */
  int32_t index; /**< The CUDA device index. The CPU ignores it. */
} SpotweldDevice;

/** A cudaStream_t. Null is CUDA's default stream. Calls on the CPU ignore the stream, and finish
 * before they return. */
typedef struct CUstream_st* SpotweldStream;

/** Waits for the stream, and reports a deferred error as SPOTWELD_ERROR_INVALID_ARGUMENT.
 *
 * A deferred error is a bad value that a GPU kernel met inside a tensor: an index out of range, or
 * a row of logits with no token to draw. If any other call on a GPU comes first, that call fails
 * with the error instead of running. On the CPU the operator itself fails, and this function does
 * nothing. check.hpp has the details. */
SpotweldStatus spotweld_check(SpotweldDevice device, SpotweldStream stream);

/* The build */

/** How the library was built. Later releases add members only at the end. */
typedef struct SpotweldBuildInfo {
  const char* version; /**< Such as "0.4.0". */
  const char* compiler;
  const char* cuda_version; /**< "" in a CPU-only build. */
  const char* cuda_archs;   /**< Space-separated, such as "80 90a". */
} SpotweldBuildInfo;

/** Describes the library that is loaded, which owns the result. */
const SpotweldBuildInfo* spotweld_build_info(void);

/** Sets `name` to the back end that operators use on a device: "avx512", "avx2" or "baseline" on
 * the CPU, and "tuned" or "portable" on a GPU. Fails for a GPU that this build cannot run on. */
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

/** Returns PyTorch's name for the type, such as "bfloat16", or else "an unknown dtype". */
const char* spotweld_name_of(SpotweldDType dtype);

enum { SPOTWELD_MAX_RANK = 16 };

typedef struct SpotweldShape {
  int32_t rank;
  int64_t sizes[SPOTWELD_MAX_RANK]; /**< Outermost first. Those past `rank` are not read. */
} SpotweldShape;

/** A strided view of memory that the caller owns. An input is never written through its view. */
typedef struct SpotweldTensor {
  void* data; /**< On `device`. It needs only the alignment of one element. */
  SpotweldDType dtype;
  SpotweldDevice device;
  SpotweldShape shape;
  /** One stride for each dimension, in host memory. Strides count elements, and may be zero or
   * negative. Null means row-major with no gaps. */
  const int64_t* strides;
} SpotweldTensor;

/** Sets `bytes` to the size of a tensor of this shape and dtype that has no gaps. */
SpotweldStatus spotweld_tensor_bytes(const SpotweldShape* shape, SpotweldDType dtype,
                                     size_t* bytes);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
