/* Spotweld's C API, in C11. This header includes all of it, and needs no CUDA header.
 *
 * Each function forwards to the C++ function of the same name, so the results and the error
 * messages are the same. spotweld.hpp has the rules on accuracy, overlap, threads and linking,
 * which apply here too.
 *
 * Arguments
 *
 * - Tensors are views of memory that the caller owns. A call never allocates device memory or
 *   synchronizes, so a CUDA graph can capture it. Any number of threads may call at once.
 * - Structs and strides are in host memory, and are read only during the call.
 * - A pointer may be null only where it is called optional. In a struct of options, a member that
 *   is zero has its default.
 *
 * Errors
 *
 * - No exception crosses this API. A function that can fail returns a SpotweldStatus, and
 *   spotweld_last_error gives the message. A call whose arguments are refused has written nothing.
 * - On a GPU, a bad value inside a tensor is reported by a later call: see spotweld_check.
 *
 * Compatibility
 *
 * - A program built against one release runs with later releases of the same major version.
 *   Functions, statuses, enum values and flags are only added, and a library refuses a value or a
 *   flag that it does not know.
 * - SpotweldDsaKernels and SpotweldBuildInfo may grow at the end. The other structs never change,
 *   so a binding may copy their layouts. */
#ifndef SPOTWELD_SPOTWELD_H
#define SPOTWELD_SPOTWELD_H

#include "c/activation.h"
#include "c/attention.h"
#include "c/base.h"
#include "c/dsa.h"
#include "c/dsa_block.h"
#include "c/dsa_kernels.h"
#include "c/gemm.h"
#include "c/kv_cache.h"
#include "c/norm.h"
#include "c/quant.h"
#include "c/rope.h"
#include "c/sampling.h"

#endif
