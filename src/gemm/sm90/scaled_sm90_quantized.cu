// The Hopper FP8 matmul for an output that is itself quantized to FP8.
#include "gemm/sm90/scaled_sm90.cuh"

namespace spotweld::gemm {

template void scaled_sm90(const ScaledParams&, const Fp8GroupOutput&, const Tiling&,
                          const gpu::Queue&);

}  // namespace spotweld::gemm
