// The portable quantized matmul for the library's own Outputs.
#include "gemm/sm80/scaled_sm80.cuh"

namespace spotweld::gemm {

template void scaled_sm80(const ScaledParams&, const DefaultOutput&, const gpu::Queue&);
template void scaled_sm80(const ScaledParams&, const Fp8GroupOutput&, const gpu::Queue&);

}  // namespace spotweld::gemm
