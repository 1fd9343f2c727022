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
