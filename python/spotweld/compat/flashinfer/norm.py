"""The norms, including those of `diffusion_ops`."""

from torch import Tensor

from spotweld import norm as _norm
from spotweld.compat._static_fp8 import static_output
from spotweld.compat.flashinfer.diffusion_ops import (
    fused_dit_gate_residual_layernorm_gamma_beta,
    fused_dit_gate_residual_layernorm_scale_shift,
    fused_dit_residual_layernorm_scale_shift,
    fused_qk_rmsnorm_rope,
)

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_dit_gate_residual_layernorm_gamma_beta",
    "fused_dit_gate_residual_layernorm_scale_shift",
    "fused_dit_residual_layernorm_scale_shift",
    "fused_qk_rmsnorm_rope",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "rmsnorm",
    "rmsnorm_quant",
]


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Calls `spotweld.rmsnorm`."""
    return _norm.rmsnorm(input, weight, eps, out=out)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """Computes `rmsnorm` with `1 + weight` as the weight."""
    return _norm.rmsnorm(input, weight, eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Adds `input` to `residual`, and replaces `input` with the RMSNorm of the sum."""
    _norm.add_rmsnorm(input, residual, weight, eps, out=(residual, input))


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Computes `fused_add_rmsnorm` with `1 + weight` as the weight."""
    _norm.add_rmsnorm(input, residual, weight, eps, weight_offset=1.0, out=(residual, input))


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Writes `rmsnorm(input) * (1 / scale)` to `out`, saturating to the range of its FP8 dtype.

    The norm is rounded to the dtype of `input` first, where FlashInfer quantizes straight from
    FP32. `scale` is a number, or a float32 tensor of one element on the device of `input`. A tensor
    saves a launch.
    """
    q, given = static_output("rmsnorm_quant", out, input, scale)
    _norm.rmsnorm(input, weight, eps, quant=q.scheme, quant_scale=given, out=q)


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Adds `input` to `residual`, and writes `rmsnorm_quant` of the sum to `out`."""
    q, given = static_output("fused_add_rmsnorm_quant", out, input, scale)
    _norm.add_rmsnorm(
        input, residual, weight, eps, quant=q.scheme, quant_scale=given, out=(residual, q)
    )


def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    """Calls `spotweld.layernorm`. `gemma` is FlashInfer's name for the ordinary weight, gamma."""
    return _norm.layernorm(input, gemma, beta, eps)
