// Instantiates the kernel in norm_registers.cuh for FP8 outputs.
#include "norm/norm_registers.cuh"

namespace spotweld::gpu {

void register_norm_to_fp8(const NormParams& p, const RowTeam& team, const Queue& queue) {
  launch_register_norm<StoreKind::kFp8>(p, team, queue);
}

}  // namespace spotweld::gpu
