import torch
from torch import Tensor

from spotweld._core.scheme import FP8_TENSOR, Scheme
from spotweld.dsa import ROPE_WIDTH
from spotweld.reference._fp8 import decode, encode, quantize
from spotweld.reference._norm import rmsnorm

_E4M3 = torch.float8_e4m3fn
_TILE = 128
_TILES = Scheme(_E4M3, (1, _TILE), torch.float32, power_of_two=True, scale_floor=1e-4)


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Reinterprets a copy of the tensor's bytes, so that any strides and alignment work."""
    return tensor.new_empty(tensor.shape).copy_(tensor).view(dtype)


def _entries(latent: Tensor, rope: Tensor, size: int, scale: float | Tensor) -> Tensor:
    """Encodes `[tokens, width]` FP32 values as cache entries of `size` bytes."""
    if size > latent.shape[-1] + ROPE_WIDTH:
        q = quantize(latent, _TILES, None)
        parts = (q.data.view(torch.uint8), q.scale, rope.bfloat16())
        return torch.cat([_as(torch.uint8, part) for part in parts], -1)
    values = torch.cat([latent, rope], -1)[:, :size]
    if isinstance(scale, Tensor):
        return quantize(values, FP8_TENSOR, scale).data.view(torch.uint8)
    return encode(values * (1 / torch.tensor(scale, dtype=torch.float32)).item(), _E4M3)


def latent_write(
    kv: Tensor,
    weight: Tensor | None,
    cache: Tensor,
    slots: Tensor,
    *,
    eps: float,
    scale: float | Tensor = 1.0,
    rope: Tensor | None = None,
) -> Tensor:
    """Returns a copy of `cache` as `spotweld.dsa.latent_write` would leave it.

    The norm is in FP64, and the quantization after it is in FP32.
    """
    result = cache.view(torch.uint8).clone(memory_format=torch.contiguous_format)
    entries = result.flatten(0, -2)
    written = (slots >= 0) & (slots.long() < len(entries))
    if written.any():
        latent = kv if weight is None else rmsnorm(kv, weight, eps)
        rope = kv.new_zeros(*slots.shape, ROPE_WIDTH) if rope is None else rope
        values = latent[written].float(), rope[written].float()
        entries[slots[written].long()] = _entries(*values, cache.shape[-1], scale)
    return result.view(cache.dtype)


def latent_gather(
    cache: Tensor,
    slots: Tensor,
    *,
    width: int = 512,
    scale: float | Tensor = 1.0,
    with_rope: bool = False,
) -> Tensor:
    """`spotweld.dsa.latent_gather`, in FP64."""
    entries = cache.view(torch.uint8).flatten(0, -2)
    flat = slots.flatten().long()
    held = (flat >= 0) & (flat < len(entries))
    entries = entries[flat[held]]
    if cache.shape[-1] > width + ROPE_WIDTH:
        scales = _as(torch.float32, entries[:, width : -2 * ROPE_WIDTH]).repeat_interleave(
            _TILE, -1
        )
        rope = _as(torch.bfloat16, entries[:, -2 * ROPE_WIDTH :]).double()
        values = torch.cat([decode(entries[:, :width], _E4M3) * scales, rope], -1)
    else:
        values = decode(entries, _E4M3) * torch.as_tensor(scale, dtype=torch.float32).item()
    columns = width + ROPE_WIDTH * with_rope
    result = values.new_full((len(flat), columns), torch.nan)
    result[flat < 0] = 0
    result[held] = values[:, :columns]
    return result.view(*slots.shape, columns)
