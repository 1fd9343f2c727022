"""What both libraries' attention functions share."""

import torch
from torch import Tensor

PRECISION = "_spotweld_precision"
"""The attribute in which `accelerate` keeps the `precision` of a self-attention module."""


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts them as autocast casts the operands of PyTorch's attention."""
    device = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    return q.to(dtype), k.to(dtype), v.to(dtype)
