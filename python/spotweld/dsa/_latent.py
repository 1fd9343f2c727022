"""The paged FP8 cache of sparse latent attention (DSA). docs/dsa.md gives the byte layouts."""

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
    """RMSNorm of each token's latent, quantized from FP32 into its slot of a cache, in one launch.

    Args:
        kv: `[..., D]`, before the norm, as float32, float16 or bfloat16.
        weight: `[D]`, in the dtype of `kv` or float32. None takes `kv` as already normalized.
        cache: `[pages, page_size, entry]` or `[slots, entry]`, as uint8 or float8_e4m3fn. The size
            of an entry picks its layout. For `D = 512` that is 512 for the latent alone, 576 with
            RoPE codes, or 656 with a scale for each 128 values and RoPE in bfloat16.
        slots: `[...]`, as int32 or int64: `page * page_size + offset`. A negative one writes
            nothing. One past the cache raises `ValueError`. On a GPU it writes nothing, and the
            error comes from `spotweld.check()` or a later call.
        scale: A value is its code times this. A number's FP32 reciprocal multiplies the values, and
            a one-element float32 tensor divides them. Entries with their own scales need 1.
        rope: `[..., 64]`, in the dtype of `kv`. Without it, an entry's RoPE part is zeroed.

    Returns:
        `cache`.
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
    """Decodes the entries at `slots`. `cache` and `scale` are as for `latent_write`.

    Args:
        slots: Of any shape, as int32 or int64. A negative one gives zeros. One past the cache
            raises `ValueError`. On a GPU it gives NaN, and the error comes from `spotweld.check()`
            or a later call.
        width: That of the latents, `D`.
        with_rope: Puts an entry's 64 RoPE values after its latent.
        dtype: Float32, float16 or bfloat16. By default that of `out`, or else bfloat16.

    Returns:
        `[*slots.shape, D]`, or `[*slots.shape, D + 64]` with RoPE.
    """
    operator = "latent_gather"
    dispatch.require_tensor(operator, "slots", slots)
    width = dispatch.require_integer(operator, "width", width)
    if width < 0:
        raise ValueError(f"{operator}: width must be at least 0, got {width}")
    # The result is allocated before the native code can compare the two.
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
