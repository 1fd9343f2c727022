import torch
import torch.nn.functional as F
from torch import Tensor

from spotweld._core.quantized import Quantized
from spotweld._core.scheme import Scheme

_NO_INVERSE = 2.0**-128  # The largest scale whose inverse overflows FP32.


def encode(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts values to FP8 with saturation, and returns the codes as bytes."""
    largest = torch.finfo(dtype).max
    codes = values.clamp(-largest, largest).to(dtype).view(torch.uint8)
    return codes.masked_fill(values.isnan(), 0x80 if dtype == torch.float8_e4m3fnuz else 0x7F)


def decode(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts codes to FP64. The table is made on the CPU, which supports every FP8 dtype."""
    if dtype.itemsize > 1:
        return codes.double()
    table = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    return table.to(codes.device)[codes.view(torch.uint8).int()]


def _maxima(x: Tensor, scheme: Scheme) -> Tensor:
    """Returns each block's largest magnitude, ignoring NaN."""
    amax = x.abs().masked_fill(x.isnan(), 0)
    if scheme.block == (0, 0):
        return F.pad(amax.flatten(), (0, 1)).amax().reshape([1] * x.dim())
    for axis in (-1, -2)[: x.dim()]:
        lines = amax.movedim(axis, -1)
        extent = lines.shape[-1]
        size = max(min(scheme.block[axis] or extent, extent), 1)
        count = -(-extent // size) if scheme.block[axis] else 1
        blocks = F.pad(lines, (0, count * size - extent)).unflatten(-1, (count, size))
        amax = blocks.amax(-1).movedim(-1, axis)
    return amax


def _for_each_value(scales: Tensor, scheme: Scheme, shape: torch.Size) -> Tensor:
    if scheme.block == (0, 0):
        return scales.reshape(())
    for axis in (-1, -2)[: len(shape)]:
        if scheme.block[axis]:
            blocks = torch.arange(shape[axis], device=scales.device) // scheme.block[axis]
            scales = scales.index_select(axis, blocks)
    return scales


def _scales(amax: Tensor, scheme: Scheme) -> Tensor:
    exponents = scheme.scale_dtype == torch.float8_e8m0fnu
    power_of_two = scheme.power_of_two or exponents
    bounded = amax.minimum(amax.new_tensor(scheme.upper_bound)).clamp(min=scheme.amax_floor)
    scales = bounded / torch.full_like(amax, torch.finfo(scheme.dtype).max)
    scales = scales.clamp(min=scheme.scale_floor or (1e-10 if power_of_two else 0))
    ceiling = 2.0**127
    if power_of_two:
        scales = ((scales.view(torch.int32) + 2**23 - 1) >> 23 << 23).view(torch.float32)
    if scheme.scale_dtype == torch.float16:
        ceiling = 32768 if power_of_two else 65504
        scales = scales.clamp(min=2.0**-24 if scheme.amax_floor else 0)
    scales = scales.clamp(max=ceiling).masked_fill(amax.isinf(), torch.inf)
    if exponents:
        return (scales.view(torch.int32) >> 23).to(torch.uint8).view(scheme.scale_dtype)
    return scales.to(scheme.scale_dtype)


def quantize(x: Tensor, scheme: Scheme, scale: Tensor | None) -> Quantized:
    x = x.float()
    q = Quantized.empty(x.shape, scheme, x.device)
    scale = _scales(_maxima(x, scheme), scheme) if scale is None else scale.reshape(q.scale.shape)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[scale.element_size()]
    q.scale.view(bits).copy_(scale.view(bits))
    s = _for_each_value(decode(scale, scheme.scale_dtype).float(), scheme, x.shape).expand_as(x)
    scaled = x * (1 / s) if scheme.reciprocal else x / s
    scaled = torch.where(s.isinf() | (s.abs() <= _NO_INVERSE), x * 0, scaled)
    q.data.view(torch.uint8).copy_(encode(scaled, scheme.dtype))
    return q


def dequantize(q: Quantized) -> Tensor:
    scales = _for_each_value(decode(q.scale, q.scheme.scale_dtype), q.scheme, q.shape)
    return decode(q.data, q.scheme.dtype) * scales
