"""Our unmasked attention kernel for Hopper and a head dim of 128, and when to use it."""

from typing import Any

import torch
import torch.nn.attention
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from spotweld._blocks.speed import HALF_DTYPES, gpu_kernels
from spotweld._core import dispatch, outputs

_HEAD_DIM = 128
_PACK = 8
"""The number of values in 16 bytes, which is the alignment that TMA needs."""

_dense_attention = dispatch.define("dense_attention")


def is_offered(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether the kernel takes such heads on the device, and no other has been chosen."""
    if device.type != "cuda" or dtype not in HALF_DTYPES or head_dim != _HEAD_DIM:
        return False
    return gpu_kernels(device.index) == "wgmma" and _is_pytorchs_default()


@dispatch.constant_when_compiled
def _is_pytorchs_default() -> bool:
    """Whether the program has neither turned off one of PyTorch's attentions nor replaced it."""
    cuda: Any = torch.backends.cuda
    switches = (cuda.cudnn_sdp_enabled, cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled)
    other_flash = getattr(torch.nn.attention, "current_flash_attention_impl", lambda: None)()
    function = torch.nn.functional.scaled_dot_product_attention
    is_stock = function is torch._C._nn.scaled_dot_product_attention and other_flash is None
    return is_stock and all(is_on() for is_on in switches)


def _may_be_intercepted() -> bool:
    """Whether a function mode, such as context parallelism, may want to see PyTorch's attention.

    This cannot be part of `_is_pytorchs_default`: the compiler hides modes from constant functions.
    """
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode) is not DeviceContext for mode in modes)


def suits_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `attend` does what PyTorch's attention would. All are `[B, tokens, heads, D]`."""
    if not is_offered(q.device, q.dtype, q.shape[3]) or _may_be_intercepted():
        return False
    if not q.dtype == k.dtype == v.dtype or k.shape != v.shape or k.shape[1] == 0:
        return False
    if (k.shape[0], k.shape[2], k.shape[3]) != (q.shape[0], q.shape[2], _HEAD_DIM):
        return False
    if torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != q.dtype:
        return False
    return all(_has_tma_layout(x) for x in (q, k, v))


def _has_tma_layout(x: Tensor) -> bool:
    if not is_compiling() and (type(x) is not Tensor or x.data_ptr() % (2 * _PACK)):
        return False
    sequence, token, head, column = x.stride()
    is_aligned = sequence % _PACK == 0 and token % _PACK == 0
    return is_aligned and column == 1 and head == _HEAD_DIM and token >= x.shape[2] * _HEAD_DIM


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = outputs.empty_like("dense_attention", q, "q")
    _dense_attention((q, k, v, out), (), False)
    return out
