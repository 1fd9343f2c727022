// The skinny FP8 matmul for the library's own Outputs.
#include "gemm/skinny/scaled_skinny.cuh"

namespace spotweld::gemm {

template void scaled_skinny(const ScaledParams&, const DefaultOutput&, const gpu::Queue&);
template void scaled_skinny(const ScaledParams&, const Fp8GroupOutput&, const gpu::Queue&);

}  // namespace spotweld::gemm
