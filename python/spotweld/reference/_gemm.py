from collections.abc import Callable

import torch
from torch import Tensor

from spotweld.reference._activation import gelu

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
