"""The bit masks that the samplers take."""

import torch
from torch import Tensor

from spotweld._core import dispatch


def pack_token_mask(flags: Tensor) -> Tensor:
    """Packs bool `[..., vocabulary]` flags into a `token_mask` or `prompt_mask` for `sample`.

    The result is int32 `[..., ceil(vocabulary / 32)]`, and token `t` is bit `t % 32` of word
    `t // 32`. This helper is written in PyTorch, and takes several launches.
    """
    operator = "pack_token_mask"
    if dispatch.require_tensor(operator, "flags", flags).dtype != torch.bool:
        raise ValueError(f"{operator}: flags dtype must be bool, got {flags.dtype}")
    if flags.dim() == 0:
        raise ValueError(f"{operator}: flags rank must be at least 1, got 0")
    padded = torch.nn.functional.pad(flags, (0, -flags.shape[-1] % 32))
    bits = padded.unflatten(-1, (padded.shape[-1] // 32, 32)).int()
    places = torch.arange(32, dtype=torch.int32, device=flags.device)
    return torch.sum(bits << places, -1, dtype=torch.int32)
