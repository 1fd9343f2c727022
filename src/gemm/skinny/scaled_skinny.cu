// The skinny FP8 matmul for the library's own Outputs.
#include "gemm/skinny/scaled_skinny.cuh"

namespace spotweld::gemm {

template void scaled_skinny(const ScaledParams&, const UsualOutput&, const gpu::Queue&);
template void scaled_skinny(const ScaledParams&, const QuantizedGroups&, const gpu::Queue&);

}  // namespace spotweld::gemm
