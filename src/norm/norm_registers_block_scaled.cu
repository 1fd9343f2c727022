// Instantiates the kernel in norm_registers.cuh for MXFP8 and NVFP4 outputs.
#include "norm/norm_registers.cuh"

namespace spotweld::gpu {

void register_norm_to_block_scaled(const NormParams& p, const RowTeam& team, const Queue& queue) {
  launch_register_norm<StoreKind::kBlockScaled>(p, team, queue);
}

}  // namespace spotweld::gpu
