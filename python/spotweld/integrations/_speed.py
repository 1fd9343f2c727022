"""Where Spotweld's kernels are at least as fast as PyTorch's."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from spotweld import _native
from spotweld._dispatch import constant_when_compiled

_SKINNY_ROWS = 16
_HALVES = (torch.bfloat16, torch.float16)
_cuda_backend = _native.export("cuda_backend")


@constant_when_compiled
def _is_tuned(gpu: int) -> bool:
    return bool(_cuda_backend(gpu) == "tuned")


def is_tuned_for(x: Tensor) -> bool:
    """Whether it is a 16-bit tensor on a GPU that has the tuned back end."""
    return x.is_cuda and x.dtype in _HALVES and _is_tuned(x.device.index)


def suits_kernel(x: Tensor, weight: Tensor) -> bool:
    """Whether `linear` does what `F.linear` would, and is at least as fast."""
    # Of the subclasses, only the pending result of a collective is known to be an ordinary tensor.
    if type(x) is not Tensor and not is_compiling() and not hasattr(x, "trigger_wait"):
        return False
    if x.dtype != weight.dtype or x.device != weight.device or weight.stride(1) != 1:
        return False
    takes = x.dtype in _HALVES if x.is_cuda else x.is_cpu and x.dtype != torch.float64
    if not takes or torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        return False
    return is_tuned_for(x) or x.numel() <= _SKINNY_ROWS * weight.shape[1]
