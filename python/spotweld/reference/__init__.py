"""Every operator in plain PyTorch, written to be read and not to be fast.

Arithmetic is in FP64 and results are left unrounded, except where a number format prescribes FP32
steps. The tests hold the kernels to these functions. No operator calls them.
"""

from spotweld.reference._norm import gated_residual, modulated_layernorm
from spotweld.reference._quant import dequantize, quantize, swizzle_scales, unswizzle_scales

__all__ = [
    "dequantize",
    "gated_residual",
    "modulated_layernorm",
    "quantize",
    "swizzle_scales",
    "unswizzle_scales",
]
