// The Hopper FP8 matmul for plain outputs. The quantized output has a file of its own, so that the
// two compile in parallel.
#include "gemm/sm90/scaled_sm90.cuh"

namespace spotweld::gemm {

template void scaled_sm90(const ScaledParams&, const DefaultOutput&, const Tiling&,
                          const gpu::Queue&);

}  // namespace spotweld::gemm
