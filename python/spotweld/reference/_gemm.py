from collections.abc import Callable

import torch
from torch import Tensor

from spotweld._core.quantized import Quantized
from spotweld.reference._activation import gelu
from spotweld.reference._quant import dequantize

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "gelu": gelu,
    "gelu_tanh": lambda y: gelu(y, "tanh"),
    "silu": lambda y: y * torch.sigmoid(y),
}


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`spotweld.linear`, in FP64."""
    y = x.double() @ weight.double().T
    if bias is not None:
        y = y + bias.double().flatten()
    y = _ACTIVATIONS[activation](y)
    return y if residual is None else y + residual.double()


def gated_linear(x: Tensor, weight: Tensor, *, activation: str = "silu") -> Tensor:
    """`spotweld.gated_linear`, in FP64. It does not round the matmul's product."""
    gate, up = linear(x, weight).tensor_split(2, -1)
    return _ACTIVATIONS[activation](gate) * up


def scaled_mm(
    a: Quantized,
    b: Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`spotweld.scaled_mm`, in FP64."""
    return linear(dequantize(a), dequantize(b), bias, activation=activation, residual=residual)


def gated_scaled_mm(a: Quantized, b: Quantized, *, activation: str = "silu") -> Tensor:
    """`spotweld.gated_scaled_mm`, in FP64. It does not round the matmul's product."""
    return gated_linear(dequantize(a), dequantize(b), activation=activation)


def grouped_scaled_mm(a: Quantized, b: Quantized, offsets: Tensor, expert_ids: Tensor) -> Tensor:
    """`spotweld.grouped_scaled_mm`, in FP64."""
    x, weights = dequantize(a), dequantize(b)
    y = x.new_zeros((x.shape[0], weights.shape[1]))
    bounds = offsets.tolist()
    for begin, end, expert in zip(bounds[:-1], bounds[1:], expert_ids.tolist(), strict=True):
        y[begin:end] = 0 if expert == -1 else linear(x[begin:end], weights[expert])
    return y
