// The CUDA back end of the quantized matmuls, which picks the Output.
#include "gemm/scaled_kernels.cuh"

namespace spotweld {

void scaled_mm_cuda(const ScaledParams& p, const gpu::Queue& queue) {
  using namespace gemm;
  if (p.quantization) return launch_scaled(p, Fp8GroupOutput{p.epilogue, p.quantization}, queue);
  launch_scaled(p, DefaultOutput{p.epilogue}, queue);
}

}  // namespace spotweld
