#include "norm/resident_kernel.cuh"

namespace spotweld::gpu {

void resident_norm_to_block_scaled(const NormParams& p, const RowTeam& team, const Queue& queue) {
  launch_resident_norm<StoreFamily::kBlockScaled>(p, team, queue);
}

}  // namespace spotweld::gpu
