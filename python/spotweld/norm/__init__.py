"""Normalization over the last dimension, fused with the steps around it."""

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
