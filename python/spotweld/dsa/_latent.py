"""Writes and reads the paged FP8 cache of latents."""

import torch
from torch import Tensor

from spotweld._core import dispatch

ROPE_WIDTH = 64
"""The RoPE values in an entry that has them."""

_write = dispatch.define("latent_write")
_gather = dispatch.define("latent_gather")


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
    """Applies RMSNorm to each token's latent, and stores it as FP8 in its slot. Returns `cache`.

    The codes are `e4m3(((kv * r) * weight) * (1 / scale))` in FP32, where `r` is
    `1 / sqrt(mean(kv * kv) + eps)`. Nothing is rounded to the dtype of `kv` on the way, so some
    codes differ from those of `quantize(rmsnorm(kv))`. Codes round to nearest even and saturate at
    ±448, and NaN stays NaN.

    The size of a cache entry selects one of three layouts, which will not change:

    - `D` bytes: the latent's codes. This is vLLM's `fp8` cache for a model with no RoPE.
    - `D + 64` bytes: those codes, and then the RoPE values as codes under the same scale. This is
      vLLM's `fp8` cache.
    - `D + D / 32 + 128` bytes (656 for a `D` of 512): the codes, a float32 scale for each 128 of
      them, and the RoPE values as bfloat16, all little-endian. This is vLLM's and FlashMLA's
      `fp8_ds_mla`. `D` must be a multiple of 128, and `scale` must be 1. Each stored scale is
      `2^ceil(log2(max(amax / 448, 1e-4)))`, where `amax` is the largest magnitude other than NaN.

    Args:
        kv: `[..., D]`, the latents before their norm.
        weight: `[D]`, in the dtype of `kv` or float32. None skips the norm.
        cache: `[pages, page_size, entry]` or `[slots, entry]`, as uint8 or float8_e4m3fn, with up
            to 2^31 slots. For FlashMLA's four-dimensional cache, pass `cache[:, :, 0]`.
        slots: `[...]`, as int32 or int64. A negative slot is padding, and writes nothing. A
            repeated slot gets any mix of its tokens' bytes.
        scale: What the codes are multiplied by when read. It is not stored. Pass a positive number,
            or a float32 tensor of one element, which may change between replays of a CUDA graph.
            The values are divided by a tensor, as in vLLM, but multiplied by a number's reciprocal,
            so a tie can round differently.
        rope: `[..., 64]`, in the dtype of `kv`, stored with no norm. Without it, an entry's RoPE
            part is zeroed.

    Raises:
        ValueError: A slot is past the cache. On a GPU, see `spotweld.check`.
    """
    tensor, number = (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
    _write((kv, cache, tensor, slots, weight, rope), (number, eps), True)
    return cache


def latent_gather(
    cache: Tensor,
    slots: Tensor,
    *,
    width: int = 512,
    scale: float | Tensor = 1.0,
    with_rope: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Reads and dequantizes the cache entries at `slots`.

    Args:
        cache, scale: As for `latent_write`. Scales inside the entries need not be powers of two.
        slots: Any shape, as int32 or int64. A negative slot gives zeros.
        width: The width `D` of the latents.
        with_rope: Appends each entry's 64 RoPE values to its latent.
        dtype: Float32, float16 or bfloat16. Defaults to that of `out`, or else to bfloat16.

    Returns:
        `[*slots.shape, D]`, or `[*slots.shape, D + 64]` with RoPE.

    Raises:
        ValueError: A slot is past the cache. On a GPU, see `spotweld.check`.
    """
    operator = "latent_gather"
    dispatch.require_tensor(operator, "slots", slots)
    width = dispatch.require_integer(operator, "width", width)
    if width < 0:
        raise ValueError(f"{operator}: width must be at least 0, got {width}")
    # Check the width here, because the result is allocated before the native checks run.
    entry = dispatch.require_tensor(operator, "cache", cache).shape[-1:]
    if entry and width > entry[0]:
        raise ValueError(
            f"{operator}: width must be at most the cache entry size, {entry[0]}, got {width}"
        )
    if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"{operator}: dtype must be float32, float16 or bfloat16, got {dtype}")
    shape = [*slots.shape, width + ROPE_WIDTH if with_rope else width]
    if out is None:
        result = slots.new_empty(shape, dtype=dtype or torch.bfloat16)
    else:
        result = dispatch.require_tensor(operator, "out", out)
        if list(out.shape) != shape:
            raise ValueError(f"{operator}: out shape must be {shape}, got {list(out.shape)}")
        if dtype not in (None, out.dtype):
            raise ValueError(f"{operator}: out dtype must be {dtype}, got {out.dtype}")
    tensor, number = (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
    _gather((slots, cache, tensor, result), (number, width), out is not None)
    return result
