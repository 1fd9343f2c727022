"""Fused inference operators for LLMs and video diffusion."""

from spotweld import norm, quant, reference
from spotweld._native import BUILD as _BUILD
from spotweld.integrations import accelerate
from spotweld.norm import (
    fused_dit_gate_residual_layernorm_gamma_beta,
    fused_dit_gate_residual_layernorm_scale_shift,
    fused_dit_residual_layernorm_scale_shift,
    gated_residual,
    modulated_layernorm,
)
from spotweld.quant import MXFP8, NVFP4, Quantized, Scheme, dequantize, quantize

__version__: str = _BUILD["version"]

__all__ = [
    "MXFP8",
    "NVFP4",
    "Quantized",
    "Scheme",
    "accelerate",
    "dequantize",
    "fused_dit_gate_residual_layernorm_gamma_beta",
    "fused_dit_gate_residual_layernorm_scale_shift",
    "fused_dit_residual_layernorm_scale_shift",
    "gated_residual",
    "modulated_layernorm",
    "norm",
    "quant",
    "quantize",
    "reference",
]
