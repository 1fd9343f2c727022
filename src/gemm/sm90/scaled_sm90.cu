#include "gemm/sm90/scaled_sm90.cuh"

namespace spotweld::gemm {

template void scaled_sm90(const ScaledParams&, const UsualOutput&, const Tiling&,
                          const gpu::Queue&);

}  // namespace spotweld::gemm
