import math

import torch
from torch import Tensor


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`spotweld.gelu`, in FP64.

    It uses sigmoid and erfc, because `1 + tanh` and `1 + erf` lose precision for negative inputs.
    """
    x = x.double()
    if approximate == "tanh":
        return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x / 2 * torch.erfc(-x / math.sqrt(2))


def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    """`spotweld.swiglu`, in FP64."""
    gate, up = x.double().tensor_split(2, dim)
    return gate * torch.sigmoid(gate) * up


def geglu(x: Tensor, dim: int = -1, approximate: str = "none") -> Tensor:
    """`spotweld.geglu`, in FP64."""
    gate, up = x.double().tensor_split(2, dim)
    return gelu(gate, approximate) * up
