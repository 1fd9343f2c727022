/* Spotweld's C API, in C11. It needs no CUDA header, and no exception crosses it.
 *
 * A call never allocates device memory or synchronizes, and any number of threads may make calls at
 * once. One whose arguments are refused has written nothing. Structs are in host memory, and are
 * read only during the call. A pointer may be null only where it is called optional.
 *
 * Later releases of one major version only add to these headers. Of the structs, SpotweldDsaKernels
 * and SpotweldBuildInfo may grow at the end, and the others never change: a new option is a new
 * enum value or flag, which an older library refuses, or comes with a new function.
 *
 * A bad value inside a tensor on a GPU is the error of a later call: see spotweld_check. */
#ifndef SPOTWELD_SPOTWELD_H
#define SPOTWELD_SPOTWELD_H

#include "c/activation.h"
#include "c/base.h"
#include "c/dsa.h"
#include "c/dsa_block.h"
#include "c/dsa_kernels.h"
#include "c/gemm.h"
#include "c/norm.h"
#include "c/quant.h"
#include "c/rope.h"
#include "c/sampling.h"

#endif
