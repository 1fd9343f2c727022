"""Fused inference operators for LLMs and video diffusion."""

from spotweld import activation, compat, dsa, gemm, nn, norm, quant, reference, rope, sampling
from spotweld._core.faults import check
from spotweld._core.native import BUILD as _BUILD
from spotweld.activation import geglu, gelu, softmax, swiglu
from spotweld.gemm import grouped_scaled_mm, linear, scaled_mm
from spotweld.integrations import Report, accelerate, report
from spotweld.norm import (
    add_layernorm,
    add_rmsnorm,
    fused_dit_gate_residual_layernorm_gamma_beta,
    fused_dit_gate_residual_layernorm_scale_shift,
    fused_dit_residual_layernorm_scale_shift,
    gated_residual,
    layernorm,
    modulated_layernorm,
    rmsnorm,
)
from spotweld.quant import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    Quantized,
    Scheme,
    dequantize,
    quantize,
    to_e4m3fnuz,
)
from spotweld.rope import apply_rotary_pos_emb, precompute_rope_embeddings, qk_norm_rope
from spotweld.sampling import SampleInfo, sample, sample_with_info, top_k_sampling, top_p_sampling

__version__: str = _BUILD["version"]

__all__ = [
    "FP8_BLOCK",
    "FP8_GROUP",
    "FP8_ROW",
    "FP8_TENSOR",
    "MXFP8",
    "NVFP4",
    "Quantized",
    "Report",
    "SampleInfo",
    "Scheme",
    "accelerate",
    "activation",
    "add_layernorm",
    "add_rmsnorm",
    "apply_rotary_pos_emb",
    "check",
    "compat",
    "dequantize",
    "dsa",
    "fused_dit_gate_residual_layernorm_gamma_beta",
    "fused_dit_gate_residual_layernorm_scale_shift",
    "fused_dit_residual_layernorm_scale_shift",
    "gated_residual",
    "geglu",
    "gelu",
    "gemm",
    "grouped_scaled_mm",
    "layernorm",
    "linear",
    "modulated_layernorm",
    "nn",
    "norm",
    "precompute_rope_embeddings",
    "qk_norm_rope",
    "quant",
    "quantize",
    "reference",
    "report",
    "rmsnorm",
    "rope",
    "sample",
    "sample_with_info",
    "sampling",
    "scaled_mm",
    "softmax",
    "swiglu",
    "to_e4m3fnuz",
    "top_k_sampling",
    "top_p_sampling",
]
