"""The FP8 functions of Modular MAX's `fp8_quantization` module, for PyTorch tensors.

As in MAX, you allocate every output, and the functions return nothing. Tensors replace MAX's loader
functions, and their shapes replace its counts. Below, `amax` is the largest magnitude in a group,
and `F` is the largest value of the FP8 dtype. The functions differ from MAX's in these ways:

- A partial last group is quantized, and has a scale.
- A NaN stays a NaN. A static scale of 0 turns finite values into 0.
- Every matmul takes any FP8 dtype, any scale dtype and either value of `transpose_b`. With a K of
  0, it zeroes `c`.
- The offsets and expert ids of a grouped matmul are checked, as in `spotweld.grouped_scaled_mm`.
"""

from spotweld.compat.max._gemm import (
    blockwise_scaled_fp8_with_epilogue,
    matmul_dynamic_scaled_fp8,
    naive_blockwise_scaled_fp8_grouped_matmul,
    naive_blockwise_scaled_fp8_grouped_matmul_kernel,
    naive_blockwise_scaled_fp8_matmul,
    naive_blockwise_scaled_fp8_matmul_kernel,
)
from spotweld.compat.max._quant import (
    batched_quantize_dynamic_scaled_fp8,
    convert_e4m3fn_to_e4m3fnuz,
    max_reduction_scale_kernel,
    quantize_dynamic_scaled_fp8,
    quantize_static_scaled_fp8,
    quantize_tensor_dynamic_scaled_fp8,
    zero_scale_global_kernel,
)

__all__ = [
    "batched_quantize_dynamic_scaled_fp8",
    "blockwise_scaled_fp8_with_epilogue",
    "convert_e4m3fn_to_e4m3fnuz",
    "matmul_dynamic_scaled_fp8",
    "max_reduction_scale_kernel",
    "naive_blockwise_scaled_fp8_grouped_matmul",
    "naive_blockwise_scaled_fp8_grouped_matmul_kernel",
    "naive_blockwise_scaled_fp8_matmul",
    "naive_blockwise_scaled_fp8_matmul_kernel",
    "quantize_dynamic_scaled_fp8",
    "quantize_static_scaled_fp8",
    "quantize_tensor_dynamic_scaled_fp8",
    "zero_scale_global_kernel",
]
