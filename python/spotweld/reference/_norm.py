import torch
from torch import Tensor


def _term(tensor: Tensor | None, absent: float) -> Tensor | float:
    return absent if tensor is None else tensor.double()


def _vector(tensor: Tensor | None, absent: float) -> Tensor | float:
    return absent if tensor is None else tensor.double().flatten()


def gated_residual(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    *,
    gate_bias: Tensor | None = None,
    input_scale: Tensor | None = None,
) -> Tensor:
    """`spotweld.gated_residual`, in FP64."""
    multiplier = (_term(gate, 1) + _vector(gate_bias, 0)) * _vector(input_scale, 1)
    return x.double() * multiplier + _term(residual, 0)


def modulated_layernorm(
    x: Tensor,
    *,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate_bias: Tensor | None = None,
    scale_bias: Tensor | None = None,
    shift_bias: Tensor | None = None,
    input_scale: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """`spotweld.modulated_layernorm`, in FP64."""
    r = gated_residual(x, residual, gate, gate_bias=gate_bias, input_scale=input_scale)
    deviation = r - r.mean(-1, keepdim=True)
    n = deviation / torch.sqrt(deviation.square().mean(-1, keepdim=True) + eps)
    y = n * _vector(weight, 1) + _vector(bias, 0)
    y = y * (1 + _term(scale, 0) + _vector(scale_bias, 0))
    return r, y + _term(shift, 0) + _vector(shift_bias, 0)


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    """`spotweld.rmsnorm`, in FP64."""
    x = x.double()
    n = x / torch.sqrt(x.square().mean(-1, keepdim=True) + eps)
    return n * (_vector(weight, 1) + weight_offset)


def layernorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`spotweld.layernorm`, in FP64."""
    return modulated_layernorm(x, weight=weight, bias=bias, eps=eps)[1]


def add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`spotweld.add_rmsnorm`, in FP64."""
    r = gated_residual(x, residual, None)
    return r, rmsnorm(r, weight, eps, weight_offset=weight_offset)


def add_layernorm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """`spotweld.add_layernorm`, in FP64."""
    return modulated_layernorm(x, residual=residual, weight=weight, bias=bias, eps=eps)
