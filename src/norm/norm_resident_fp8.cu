#include "norm/resident_kernel.cuh"

namespace spotweld::gpu {

void resident_norm_to_fp8(const NormParams& p, const RowTeam& team, const Queue& queue) {
  launch_resident_norm<StoreFamily::kFp8>(p, team, queue);
}

}  // namespace spotweld::gpu
