"""Decides when `attention` may take the place of PyTorch's scaled dot-product attention (SDPA)."""

from typing import Any

import torch
import torch.nn.attention
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from spotweld._blocks import speed
from spotweld._core.dispatch import constant_when_compiled

_other_flash_attention = getattr(torch.nn.attention, "current_flash_attention_impl", lambda: None)


def replaces_sdpa(q: Tensor, k: Tensor, v: Tensor, at_any_speed: bool = False) -> bool:
    """Whether ours does what SDPA would, and is at least as fast. `q` is `[B, S, heads, D]`.

    `at_any_speed` is for a call that SDPA cannot do, whose other choice stores all the scores.
    """
    dtype, (_, queries, _, head_dim) = q.dtype, q.shape
    kernels = speed.kernels_of(q)
    if at_any_speed:
        if kernels == "none" or dtype not in (torch.float32, *speed.HALF_DTYPES):
            return False
    elif not speed.is_attention_faster(kernels, dtype, head_dim, queries == 1):
        return False
    if k.dtype != dtype or v.dtype != dtype:
        return False
    if not (is_compiling() or type(q) is type(k) is type(v) is Tensor):
        return False
    device = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype:
        return False
    return not is_sdpa_chosen()


def is_sdpa_chosen() -> bool:
    """Whether the program has picked, replaced or intercepted SDPA, and so expects it to run."""
    return not _is_pytorchs_default() or _may_be_intercepted()


def describe_attention(projection: nn.Module, head_dim: int, precision: str | None) -> str:
    """Says which attention a usual call takes, given the layer that projects its queries."""
    weight = _weight_of(projection)
    if is_sdpa_chosen():
        return "PyTorch's attention, as sdpa_kernel, a patch or a function mode chose it"
    if weight.is_meta:
        return "It is offloaded, and takes the faster attention of the device that runs it"
    kernels, dtype = speed.kernels_of(weight), weight.dtype
    if speed.is_attention_faster(kernels, dtype, head_dim, is_decoding=False):
        return describe_precision(projection, precision)
    if speed.is_attention_faster(kernels, dtype, head_dim, is_decoding=True):
        return "PyTorch's attention, or Spotweld's for one token at a time"
    heads = f"{str(dtype).removeprefix('torch.')} heads of {head_dim}"
    return f"PyTorch's attention, as Spotweld's is not tuned for {heads} on {weight.device}"


def describe_precision(projection: nn.Module, precision: str | None) -> str:
    if precision is None:
        return "Spotweld's attention"
    if speed.kernels_of(_weight_of(projection)) == "wgmma":
        return "Spotweld's attention, in FP8 for more than 16 tokens"
    return "Spotweld's attention, which uses FP8 only on Hopper"


def _weight_of(projection: nn.Module) -> Tensor:
    """The layer may be quantized, or wrapped in an adapter or a module of the user's."""
    return next(projection.parameters(), torch.empty(0, device="meta"))


@constant_when_compiled
def _is_pytorchs_default() -> bool:
    """Whether the program has neither turned off one of PyTorch's attentions nor replaced it."""
    cuda: Any = torch.backends.cuda
    if not (cuda.flash_sdp_enabled() and cuda.cudnn_sdp_enabled()):
        return False
    if not cuda.mem_efficient_sdp_enabled() or _other_flash_attention() is not None:
        return False
    function = torch.nn.functional.scaled_dot_product_attention
    return function is torch._C._nn.scaled_dot_product_attention


def _may_be_intercepted() -> bool:
    """Whether a function mode, such as context parallelism, may want to see PyTorch's attention.

    This cannot be part of `_is_pytorchs_default`: the compiler hides modes from constant functions.
    """
    modes = torch.overrides._get_current_function_mode_stack()
    return bool(modes) and any(type(mode) is not DeviceContext for mode in modes)
