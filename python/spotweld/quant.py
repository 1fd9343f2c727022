"""Quantized tensors, their schemes, and conversions to and from them.

A quantized tensor stores each value as a small *code*. Each *block* of values shares a *scale*, and
a value is its code times its scale. Every device produces the same bytes. E4M3 is `float8_e4m3fn`,
and E8M0 is `float8_e8m0fnu`, which holds only powers of two.

Attributes:
    FP8_TENSOR: E4M3 codes, with one float32 scale for the whole tensor.
    FP8_ROW: E4M3 codes, with a float32 scale for each row.
    FP8_GROUP: E4M3 codes, with a float32 scale for each 128 values of a row.
    FP8_BLOCK: E4M3 codes, with a float32 scale for each block of 128 x 128.
    MXFP8: E4M3 codes, with an E8M0 scale for each 32 values of a row.
    NVFP4: 4-bit E2M1 codes (0, 0.5, 1, 1.5, 2, 3, 4 or 6, with a sign), an E4M3 scale for each 16
        values of a row, and one float32 *global scale* that divides every value.
"""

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
    """Quantizes `x` in blocks of its last two dimensions. Blocks at the edges may be partial.

    `Scheme` gives the rounding rules. A GPU needs three launches, and reads `x` twice, to derive
    NVFP4's global scale or the scale of a very large block, such as a whole large tensor. It never
    waits for the host, so a CUDA graph can replay the call.

    Args:
        x: `[..., width]`.
        scheme: One of this module's presets, or a `Scheme` of your own.
        scale: Static scales, to use instead of deriving them from `x`. They have the shape and
            dtype of `Quantized.scale`, and are copied into the result. Values that are too large
            for them saturate.
        global_scale: For NVFP4, a float32 tensor of one element on the device of `x`. Values above
            `2688 / global_scale` saturate. The result refers to this tensor, or copies it if
            `quantize` derived it for another result. The default is the one that `out` was given,
            if any. Otherwise it is derived, as 2688 over the largest finite magnitude in `x` and at
            most 2^118, which makes each row depend on the others. A static `scale` requires the
            global scale that it was made with.
        out: Where to write. See `Quantized.empty`.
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
    """Returns the values of `q`, as float32, float16 or bfloat16.

    If `out` is given, its dtype overrides `dtype`.
    """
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
    """Converts `q` to float8_e4m3fnuz codes, the FP8 format of AMD's MI300, with the same values.

    The same byte is worth half as much in that format, so the scales double. Float16 scales become
    float32 to make room. A scale of 2^127 or more stays as it is, and its codes double instead. -0
    becomes 0, and NaN stays NaN.

    Args:
        q: An FP8 tensor with float8_e4m3fn codes.
        out: Where to write. Its codes and scales may be views of those of `q`, unless the scales of
            `q` are float16.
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
    """Checks a quantized argument, and returns its scheme as text for the native code."""
    if not isinstance(q, Quantized):
        raise ValueError(f"{operator}: {name} must be a Quantized, got {type(q).__name__}")
    text = scheme_text(operator, f"{name}.scheme", q.scheme)
    scales.require_scale(operator, f"{name}.scale", q.scale, q.scheme, q.shape, q.device)
    return text
