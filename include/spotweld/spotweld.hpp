// Spotweld's C++20 API. This header includes all of it, and states the rules that every operator
// follows. Each operator's own contract is at its declaration. spotweld.h is the same API in C.
//
// Memory and streams
//
// - Operators take views of memory that the caller owns (tensor.hpp). All tensors of a call are on
//   one device. Any size, strides and alignment work with no copy, though some are slower.
// - A call never allocates device memory, synchronizes, or reads device memory on the host, so a
//   CUDA graph can capture it. There is no JIT compilation or autotuning.
// - On a GPU the work is queued on the stream. On the CPU it is done when the call returns.
// - An output may be the same memory as an input only where the operator says so. Any other overlap
//   with an output is refused. Separate rows or columns of one buffer are accepted, but the check
//   is cautious, and refuses some finely interleaved views that do not touch.
// - Scratch comes from the caller. Only some quantized outputs (quant.hpp), attention
//   (attention.hpp), and sparse_attention and the DSA layer (dsa_block.hpp) need any.
//
// Results
//
// - Unless an operator says otherwise, it computes in FP32 and rounds once to the output's dtype. A
//   NaN stays visible, and stays in its own row.
// - On one device, a row's bits do not depend on its position, the batch size, the strides, the
//   alignment or the number of threads, and all CPU back ends agree. The exceptions are
//   quantization scales that span rows, a sampler with one seed for the whole batch, and the
//   matmuls and attention, whose headers say what they promise.
//
// Errors
//
// - Bad arguments throw before anything is written (errors.hpp). On a GPU, a bad value inside a
//   tensor, such as an index out of range, is thrown by a later call (check.hpp).
//
// Threads
//
// - Any number of threads may call at once, whatever their current CUDA devices are.
// - A large CPU call is shared among OpenMP's threads, so OMP_NUM_THREADS and omp_set_num_threads()
//   set their number. A small one stays on the calling thread.
// - Stacks of 128 KB are enough for the caller and for OpenMP's workers.
// - A forked child may call any CPU operator, even if its parent has used OpenMP.
// - The library keeps a little host memory: 1 MB for each thread that has run a matmul or
//   attention on the CPU, a 256 KB table for each 16-bit dtype that the CPU's exact GELU has seen,
//   and one page that is registered with CUDA for reporting errors.
//
// Linking and compatibility
//
// - Link libspotweld.so, which in CMake is spotweld::spotweld. It needs the C++ and OpenMP
//   runtimes, and no CUDA header. Its CUDA runtime is built in and hidden, so it cannot clash with
//   yours, and it looks for the driver only when a GPU is used. The library stays loaded after
//   dlclose().
// - A program built against one release compiles and runs with later releases of the same major
//   version, which is the number in the soname. That holds before 1.0 too. Functions and enum
//   values are only added, and structs never change. gemm_functor.cuh is the one exception.
#pragma once

#include "spotweld/activation.hpp"
#include "spotweld/attention.hpp"
#include "spotweld/check.hpp"
#include "spotweld/dsa.hpp"
#include "spotweld/dsa_block.hpp"
#include "spotweld/dsa_kernels.hpp"
#include "spotweld/dtype.hpp"
#include "spotweld/errors.hpp"
#include "spotweld/gemm.hpp"
#include "spotweld/info.hpp"
#include "spotweld/kv_cache.hpp"
#include "spotweld/norm.hpp"
#include "spotweld/quant.hpp"
#include "spotweld/rope.hpp"
#include "spotweld/sampling.hpp"
#include "spotweld/softmax.hpp"
#include "spotweld/tensor.hpp"
