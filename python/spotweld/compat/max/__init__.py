"""The FP8 functions of Modular MAX's `fp8_quantization`, with its scale rules and layouts.

As there, the caller allocates every output and the functions return nothing. Tensors stand in for
MAX's loaders, and their shapes for its counts. docs/migration.md lists the differences.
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
