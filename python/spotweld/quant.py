"""Quantization. docs/fp8.md and docs/quantization.md give the rounding rules and byte layouts."""

from dataclasses import replace

import torch
from torch import Tensor

from spotweld._core import dispatch, outputs, scales
from spotweld._core.quantized import Quantized, new_global_scale, require_global_scale
from spotweld._core.scheme import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    Scheme,
    scheme_text,
)

__all__ = [
    "FP8_BLOCK",
    "FP8_GROUP",
    "FP8_ROW",
    "FP8_TENSOR",
    "MXFP8",
    "NVFP4",
    "Quantized",
    "Scheme",
    "dequantize",
    "quantize",
    "to_e4m3fnuz",
]

_quantize_nvfp4 = dispatch.define("quantize_nvfp4")
_dequantize = dispatch.define("dequantize")
_to_e4m3fnuz = dispatch.define("to_e4m3fnuz")


def quantize(
    x: Tensor,
    scheme: Scheme,
    *,
    scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Quantizes `x` in blocks of its last two dimensions. Those at the edges may be partial.

    Args:
        x: `[..., width]`, as float32, float16 or bfloat16.
        scheme: `FP8_TENSOR`, `FP8_ROW`, `FP8_GROUP`, `FP8_BLOCK`, `MXFP8`, `NVFP4`, or your own.
        scale: Static scales, to use instead of deriving them from `x`, with the shape and dtype of
            `Quantized.scale`. The result holds a copy. Values past their range saturate.
        global_scale: For NVFP4, one float32 on the device of `x`, which the result refers to, or
            copies if it was derived. It defaults to one that `out` was given. Otherwise it is
            derived, as 2688 over the largest finite magnitude in `x`. A static `scale` needs the
            one that it was made with.
        out: Where to write; see `Quantized.empty`.
    """
    q, arguments, text = outputs.quantized_result(
        "quantize", x, (scheme, scale, global_scale), out, names=("scheme", "scale")
    )
    if text == NVFP4._text and scale is None and arguments[1] is None:
        derived = new_global_scale(x) if q.global_scale is None else q.global_scale
        _quantize_nvfp4((x, derived, q.data, q.scale), (), out is not None)
        q.global_scale = q._derived_scale = derived
    else:
        outputs.launch_quantize((x, *arguments), (text, False), out is not None)
        outputs.finish(q, arguments)
    return q


def dequantize(
    q: Quantized, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None
) -> Tensor:
    """The values of `q`, as float32, float16 or bfloat16. Given `out`, its dtype is used."""
    text = _checked("dequantize", "q", q)
    require_global_scale("dequantize", "q", q)
    values = out
    if values is None:
        if dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"dequantize: dtype must be float32, float16 or bfloat16, got {dtype}")
        values = torch.empty(q.shape, dtype=dtype, device=q.device)
    elif dispatch.require_tensor("dequantize", "out", values).shape != q.shape:
        raise ValueError(f"dequantize: out shape must be {list(q.shape)}, got {list(values.shape)}")
    _dequantize((q.data, q.scale, q.global_scale, values), (text,), out is not None)
    return values


def to_e4m3fnuz(q: Quantized, *, out: Quantized | None = None) -> Quantized:
    """The same values with float8_e4m3fnuz codes, the FP8 of AMD's MI300.

    A code is worth half as much there, so the scales double, and float16 ones become float32 to
    have room for that. -0 becomes 0, and NaN stays NaN.

    Args:
        q: An FP8 tensor with float8_e4m3fn codes.
        out: Where to write. Its parts may be views of those of `q`, but for float16 scales.
    """
    text = _checked("to_e4m3fnuz", "q", q)
    if q.scheme._swizzled or q.scheme.dtype != torch.float8_e4m3fn:
        raise ValueError(f"to_e4m3fnuz: q must be FP8 with float8_e4m3fn codes, got {q}")
    if q.global_scale is not None:
        raise ValueError("to_e4m3fnuz: q.global_scale must be absent for FP8, got a tensor")
    converted = out
    if converted is None:
        scheme = replace(q.scheme, dtype=torch.float8_e4m3fnuz)
        if scheme.scale_dtype == torch.float16:
            scheme = replace(scheme, scale_dtype=torch.float32)
        converted = Quantized.empty(q.shape, scheme, q.device)
    texts = (text, _checked("to_e4m3fnuz", "out", converted))
    codes, mended = (
        t.view(torch.uint8) if t.dtype == torch.int32 else t for t in (q.data, converted.data)
    )
    _to_e4m3fnuz((codes, q.scale, None, mended, converted.scale), texts, out is not None)
    return converted


def _checked(operator: str, name: str, q: object) -> str:
    """The text of the scheme of a quantized argument."""
    if not isinstance(q, Quantized):
        raise ValueError(f"{operator}: {name} must be a Quantized, got {type(q).__name__}")
    text = scheme_text(operator, f"{name}.scheme", q.scheme)
    scales.require_scale(operator, f"{name}.scale", q.scale, q.scheme, q.shape, q.device)
    return text
