"""`flashinfer.norm`."""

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
    """`spotweld.rmsnorm`."""
    return _norm.rmsnorm(input, weight, eps, out=out)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rmsnorm` with `1 + weight`."""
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
    """`fused_add_rmsnorm` with `1 + weight`."""
    _norm.add_rmsnorm(input, residual, weight, eps, weight_offset=1.0, out=(residual, input))


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`out = rmsnorm(input) * (1 / scale)`, saturating, in the FP8 dtype of `out`.

    `scale` is a number, or one float32 on the device of `input`, which saves a launch.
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
    """`spotweld.layernorm`. `gemma` is FlashInfer's name for gamma: nothing is added to it."""
    return _norm.layernorm(input, gemma, beta, eps)
