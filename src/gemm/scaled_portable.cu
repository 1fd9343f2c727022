#include "gemm/scaled_portable.cuh"

namespace spotweld::gemm {

template void scaled_portable(const ScaledParams&, const UsualOutput&, const gpu::Queue&);
template void scaled_portable(const ScaledParams&, const QuantizedGroups&, const gpu::Queue&);

}  // namespace spotweld::gemm
