// Lets the host find out which architecture the kernels were compiled for, as the current device
// will run them. It reads the function attributes of an empty probe kernel.
#pragma once

#include <cuda_runtime.h>

#include "gpu/rows/team.hpp"
#include "gpu/runtime/queue.hpp"

namespace spotweld::gpu {

/// No attribute distinguishes sm_90a from sm_90. The probe therefore has this launch bound only
/// when compiled for sm_90a, and the host reads it back as maxThreadsPerBlock.
inline constexpr int kThreadsWithWgmma = RowTeam::kMaxThreads;

/// The probe is a template so that it is compiled in the translation unit that names `Tag`, with
/// the same flags as the kernels there.
template <class Tag>
__global__ void
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__launch_bounds__(kThreadsWithWgmma)
#endif
    probe_kernel() {
}

inline Target target_of(const cudaFuncAttributes& probe) {
  return {probe.ptxVersion, probe.maxThreadsPerBlock == kThreadsWithWgmma};
}

}  // namespace spotweld::gpu
