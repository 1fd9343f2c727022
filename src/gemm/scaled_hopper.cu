#include "gemm/scaled_hopper.cuh"

namespace spotweld::gemm {

template void scaled_hopper(const ScaledParams&, const UsualOutput&, const Tiling&,
                            const gpu::Queue&);

}  // namespace spotweld::gemm
