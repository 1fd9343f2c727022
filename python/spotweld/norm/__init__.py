"""Norms along the last dimension, fused with the steps around them.

A norm applies its weight before its one rounding, and normalizes a residual sum before that sum is
rounded. transformers and diffusers round at both points, so the last bit of some outputs differs
from theirs.

The variance stays accurate when the mean is far larger than the spread. A row of width `H`
overflows FP32 and becomes NaN if its standard deviation (for RMSNorm, its root mean square) exceeds
`1.8e19 / sqrt(H)`. On a GPU, rows that do not start on multiples of 16 bytes take a slower kernel.
"""

from spotweld.norm._dit import (
    fused_dit_gate_residual_layernorm_gamma_beta,
    fused_dit_gate_residual_layernorm_scale_shift,
    fused_dit_residual_layernorm_scale_shift,
)
from spotweld.norm._modulated import gated_residual, modulated_layernorm
from spotweld.norm._plain import add_layernorm, add_rmsnorm, layernorm, rmsnorm

__all__ = [
    "add_layernorm",
    "add_rmsnorm",
    "fused_dit_gate_residual_layernorm_gamma_beta",
    "fused_dit_gate_residual_layernorm_scale_shift",
    "fused_dit_residual_layernorm_scale_shift",
    "gated_residual",
    "layernorm",
    "modulated_layernorm",
    "rmsnorm",
]
