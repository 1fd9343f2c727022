"""Quantizes the values that are written over a weight.

Unrelated values are rounded to nearest, as `quantize` does. Values that were computed from the old
weight, as when an adapter is merged, lie close to its codes, so rounding to nearest would erase the
change. Those are rounded stochastically, which preserves the change on average.
"""

import torch
from torch import Tensor
from torch.nn import functional

from spotweld.quant import Quantized, dequantize, quantize

_CLOSE = 0.24
"""Values count as computed from the old weight if their mean distance to a code is below this.

It is in FP8 steps. Unrelated values average 0.25.
"""


def requantize(values: Tensor, old: Quantized) -> Quantized:
    """Quantizes `values` in the scheme of `old`. A block with no changed value keeps its bytes."""
    scheme = old.scheme
    changed = values != dequantize(old, values.dtype)
    derived = quantize(values, scheme).scale
    scale = torch.where(_any_in_block(changed, old), derived.float(), old.scale.float())
    scale = scale.to(scheme.scale_dtype)
    nearest = quantize(values, scheme, scale=scale).data
    codes = _round(values, Quantized(nearest, scale, scheme), changed, old)
    kept = ~changed & (_scale_by_element(scale, old) == _scale_by_element(old.scale, old))
    codes = torch.where(kept, old.data.view(torch.uint8), codes.view(torch.uint8))
    return Quantized(codes.view(scheme.dtype), scale, scheme)


def _any_in_block(mask: Tensor, q: Quantized) -> Tensor:
    (rows, columns), (down, across) = q.shape, q.scale.shape
    height, width = q.scheme.block[0] or rows, q.scheme.block[1] or columns
    padded = functional.pad(mask, (0, across * width - columns, 0, down * height - rows))
    return padded.view(down, height, across, width).any(3).any(1)


def _scale_by_element(scale: Tensor, like: Quantized) -> Tensor:
    """Expands the scales of blocks to one scale for each element."""
    return dequantize(Quantized(torch.ones_like(like.data), scale, like.scheme))


def _round(values: Tensor, nearest: Quantized, changed: Tensor, old: Quantized) -> Tensor:
    """The codes of `nearest`, or stochastic ones if the values were computed from `old`."""
    info = torch.finfo(nearest.scheme.dtype)
    exact = (values.float() / _scale_by_element(nearest.scale, nearest)).clamp(info.min, info.max)
    mantissa_bits = 2 if nearest.scheme.dtype == torch.float8_e5m2 else 3
    step = (exact.abs().clamp(min=info.smallest_normal).log2().floor() - mantissa_bits).exp2()
    distance = (exact - nearest.data.float()).abs()
    # A dequantized copy of a weight differs from exact codes only by the rounding to its dtype.
    is_copy = (distance <= 2 * torch.finfo(values.dtype).eps * exact.abs()).all()
    if is_copy or not (distance / step)[changed & (values != 0)].mean() < _CLOSE:
        return nearest.data
    # Seeding from the old codes makes replicas agree, and leaves the global generator alone.
    generator = torch.Generator(values.device).manual_seed(int(old.data.view(torch.uint8).sum()))
    noise = torch.rand(exact.shape, generator=generator, dtype=exact.dtype, device=exact.device)
    steps = exact / step
    return ((steps.floor() + (noise < steps - steps.floor())) * step).to(nearest.scheme.dtype)
