import torch
import torch.nn.functional as F
from torch import Tensor

from spotweld._core.quantized import Quantized
from spotweld._core.scheme import NVFP4, Scheme, scheme_text
from spotweld.reference import _fp8

_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def swizzle_scales(scales: Tensor) -> Tensor:
    """Converts one-byte `[..., rows, blocks]` scales to the swizzled layout of `Quantized`."""
    codes = torch.atleast_2d(scales.view(torch.uint8))
    codes = F.pad(codes, (0, -codes.shape[-1] % 4, 0, -codes.shape[-2] % 128))
    *batch, rows, blocks = codes.shape
    tiles = codes.reshape(*batch, rows // 128, 4, 32, blocks // 4, 4)
    return tiles.transpose(-4, -2).contiguous().view(scales.dtype)


def unswizzle_scales(q: Quantized) -> Tensor:
    """Returns the scales of `q` as `[..., rows, blocks]`, in `q.scheme.scale_dtype`."""
    if not q.scheme._swizzled:
        return q.scale
    if q.scale_layout != "swizzled":
        return q.scale.view(q.scheme.scale_dtype)
    codes = q.scale.view(torch.uint8).transpose(-4, -2).flatten(-5, -3).flatten(-2)
    blocks = -(-q.shape[-1] // q.scheme.block[1])
    codes = codes[..., : q.shape[-2], :blocks] if len(q.shape) > 1 else codes[0, :blocks]
    return codes.view(q.scheme.scale_dtype)


def _encode_e2m1(values: Tensor) -> Tensor:
    codes = torch.zeros_like(values, dtype=torch.uint8)
    for code in range(1, 8):
        midpoint = (_E2M1_VALUES[code - 1] + _E2M1_VALUES[code]) / 2
        codes += values.abs() >= midpoint if code % 2 == 0 else values.abs() > midpoint
    return (codes + 8 * values.signbit().to(torch.uint8)).masked_fill(values.isnan(), 7)


def _mxfp8_scales(blocks: Tensor) -> Tensor:
    amax = blocks.abs().masked_fill(blocks.isnan(), 0).amax(-1).double()
    fraction, exponent = torch.frexp(amax)  # 448 is 0.875 * 2^9.
    codes = (127 + exponent - 9 + (fraction > 0.875)).clamp(min=0).to(torch.uint8)
    return codes.masked_fill(amax == 0, 0).masked_fill(amax.isinf(), 0xFF)


def _nvfp4_scales(blocks: Tensor, global_scale: Tensor) -> Tensor:
    amax = blocks.abs().amax(-1)
    codes = _fp8.encode(global_scale * (amax * amax.new_tensor(1 / 6)), torch.float8_e4m3fn)
    return codes.masked_fill(amax == 0, 0).masked_fill(~amax.isfinite(), 0x7F)


def _global_scale(x: Tensor) -> Tensor:
    amax = F.pad(x.float().nan_to_num(0, 0, 0).abs().flatten(), (0, 1)).amax(0, keepdim=True)
    return (torch.full_like(amax, 2688) / amax).clamp(max=2.0**118)


def quantize(
    x: Tensor, scheme: Scheme, *, scale: Tensor | None = None, global_scale: Tensor | None = None
) -> Quantized:
    """`spotweld.quantize`, giving exactly the same bytes."""
    scheme_text("reference.quantize", "scheme", scheme)
    if not scheme._swizzled:
        return _fp8.quantize(x, scheme, scale)
    if scheme == NVFP4 and global_scale is None:
        if scale is not None:
            raise ValueError("reference.quantize: global_scale must be given with scale, got None")
        global_scale = _global_scale(x)
    width, block = x.shape[-1], scheme.block[1]
    blocks = F.pad(x.float(), (0, -width % block)).unflatten(-1, (-(-width // block), block))
    g = blocks.new_ones(()) if global_scale is None else global_scale.reshape(())
    if scale is not None:
        layout = Quantized.empty(x.shape, scheme, x.device)
        layout.scale = scale
        scales = unswizzle_scales(layout).view(torch.uint8)
        if scheme == NVFP4:
            scales = scales.masked_fill(blocks.isnan().any(-1), 0x7F)
    else:
        scales = _nvfp4_scales(blocks, g) if scheme == NVFP4 else _mxfp8_scales(blocks)

    multiplier = 1 / (_fp8.decode(scales, scheme.scale_dtype).float() * (1 / g))
    scaled = (blocks * multiplier.nan_to_num(0, 0, 0).unsqueeze(-1)).flatten(-2)[..., :width]
    if scheme == NVFP4:
        nibbles = F.pad(_encode_e2m1(scaled), (0, width % 2))
        codes = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    else:
        codes = _fp8.encode(scaled, scheme.dtype)
    data = codes.contiguous().view(scheme.dtype)
    tiles = swizzle_scales(scales).view(scheme.scale_dtype)
    return Quantized(data, tiles, scheme, global_scale, width=width)


def dequantize(q: Quantized) -> Tensor:
    """`spotweld.dequantize`, in FP64."""
    if not q.scheme._swizzled:
        return _fp8.dequantize(q)
    codes = q.data.view(torch.uint8)
    if q.scheme == NVFP4:
        magnitudes = torch.tensor(_E2M1_VALUES, dtype=torch.float64, device=q.device)
        nibbles = torch.stack([codes & 0xF, codes >> 4], -1).flatten(-2)
        values = torch.cat([magnitudes, -magnitudes])[nibbles.long()]
    else:
        values = codes.view(torch.float8_e4m3fn).double()
    width = q.shape[-1]
    scales = _fp8.decode(unswizzle_scales(q), q.scheme.scale_dtype)
    values = values[..., :width] * scales.repeat_interleave(q.scheme.block[1], -1)[..., :width]
    return values if q.global_scale is None else values / q.global_scale.double().reshape(())
