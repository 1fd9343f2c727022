// What a source file's kernels were compiled for, as the current device would run them.
#pragma once

#include <cuda_runtime.h>

#include "gpu/rows/team.hpp"
#include "gpu/runtime/queue.hpp"

namespace spotweld::gpu {

/// The probe's limit on threads tells the host whether it has sm_90a's instructions.
inline constexpr int kThreadsWithWgmma = RowTeam::kMaxThreads;

/// It is compiled wherever, and however, the other kernels of `Tag` are.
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
