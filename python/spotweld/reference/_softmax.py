import torch
from torch import Tensor


def softmax(x: Tensor, dim: int = -1, mask: Tensor | None = None) -> Tensor:
    """`spotweld.softmax`, in FP64."""
    x = x.double()
    if mask is not None:
        x = torch.where(mask, x, -torch.inf) if mask.dtype == torch.bool else x + mask
    nothing_left = (x == -torch.inf).all(dim, keepdim=True)
    return torch.where(nothing_left, 0, torch.softmax(x, dim))
