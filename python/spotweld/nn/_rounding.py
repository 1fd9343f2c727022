"""Quantizes the values that are written over a weight.

New values are rounded to nearest, as `quantize` does. Values that were computed from the weight, as
by merging an adapter, lie close to its codes, so that would round a small change away. Those are
rounded stochastically, which keeps the change on average.
"""

import torch
from torch import Tensor
from torch.nn import functional

from spotweld.quant import Quantized, dequantize, quantize

_CLOSE = 0.24
"""Unrelated values are on average a quarter of a step from the nearest code."""


def requantize(values: Tensor, old: Quantized) -> Quantized:
    """`values` in the scheme of `old`. A block in which none has changed keeps its bytes."""
    scheme = old.scheme
    changed = values != dequantize(old, values.dtype)
    derived = quantize(values, scheme).scale
    scale = torch.where(_any_in_block(changed, old), derived.float(), old.scale.float())
    scale = scale.to(scheme.scale_dtype)
    nearest = quantize(values, scheme, scale=scale).data
    codes = _keeping_small_changes(values, Quantized(nearest, scale, scheme), changed, old)
    kept = ~changed & (_spread(scale, old) == _spread(old.scale, old))
    codes = torch.where(kept, old.data.view(torch.uint8), codes.view(torch.uint8))
    return Quantized(codes.view(scheme.dtype), scale, scheme)


def _any_in_block(mask: Tensor, q: Quantized) -> Tensor:
    (rows, columns), (down, across) = q.shape, q.scale.shape
    height, width = q.scheme.block[0] or rows, q.scheme.block[1] or columns
    padded = functional.pad(mask, (0, across * width - columns, 0, down * height - rows))
    return padded.view(down, height, across, width).any(3).any(1)


def _spread(scale: Tensor, like: Quantized) -> Tensor:
    """Each value's scale."""
    return dequantize(Quantized(torch.ones_like(like.data), scale, like.scheme))


def _keeping_small_changes(
    values: Tensor, nearest: Quantized, changed: Tensor, old: Quantized
) -> Tensor:
    info = torch.finfo(nearest.scheme.dtype)
    exact = (values.float() / _spread(nearest.scale, nearest)).clamp(info.min, info.max)
    mantissa_bits = 2 if nearest.scheme.dtype == torch.float8_e5m2 else 3
    step = (exact.abs().clamp(min=info.smallest_normal).log2().floor() - mantissa_bits).exp2()
    distance = (exact - nearest.data.float()).abs()
    # A copy of a quantized weight's values is off its codes only by the rounding to its dtype.
    is_copy = (distance <= 2 * torch.finfo(values.dtype).eps * exact.abs()).all()
    if is_copy or not (distance / step)[changed & (values != 0)].mean() < _CLOSE:
        return nearest.data
    # The same write gives the same codes on every replica, and draws from no generator of theirs.
    generator = torch.Generator(values.device).manual_seed(int(old.data.view(torch.uint8).sum()))
    noise = torch.rand(exact.shape, generator=generator, dtype=exact.dtype, device=exact.device)
    steps = exact / step
    return ((steps.floor() + (noise < steps - steps.floor())) * step).to(nearest.scheme.dtype)
