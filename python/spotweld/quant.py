"""Block-scaled number formats. docs/quantization.md gives the rounding rules and byte layouts."""

import torch
from torch import Tensor

from spotweld import _dispatch, _outputs
from spotweld._quantized import MXFP8, NVFP4, Quantized, Scheme
from spotweld._quantized import scheme_id as _scheme_id

__all__ = ["MXFP8", "NVFP4", "Quantized", "Scheme", "dequantize", "quantize"]

_quantize = _dispatch.define(
    "quantize", ["x", "scale", "global_scale", "out!", "out_scale!"], ["int scheme"]
)
_dequantize = _dispatch.define(
    "dequantize", ["data", "scale", "global_scale", "out!"], ["int scheme"]
)


def quantize(
    x: Tensor,
    scheme: Scheme,
    *,
    scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Quantizes `x` in blocks along its last dimension. The last block of a row may be partial.

    Args:
        x: `[..., width]`, as float32, float16 or bfloat16.
        scheme: `MXFP8` or `NVFP4`.
        scale: Block scales to use instead of deriving them from `x`, laid out as
            `Quantized.scale`. The result holds a copy. Values past their range saturate.
        global_scale: For NVFP4, one float32 on the device of `x`, normally `2688 / x.abs().max()`.
            The result refers to it. Defaults to that of `out`, or else to 1.
        out: Where to write; see `Quantized.empty`.
    """
    q, arguments, number = _outputs.quantized_result(
        "quantize", x, (scheme, scale, global_scale), out, scheme_name="scheme"
    )
    _quantize((x, *arguments), (number,), out is not None)
    _outputs.finish(q, global_scale)
    return q


def dequantize(
    q: Quantized, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None
) -> Tensor:
    """The values of `q`, as float32, float16 or bfloat16. Given `out`, its dtype is used."""
    if not isinstance(q, Quantized):
        raise ValueError(f"dequantize: q must be a Quantized, got {type(q).__name__}")
    values = out
    if values is None:
        if dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"dequantize: dtype must be float32, float16 or bfloat16, got {dtype}")
        values = torch.empty(q.shape, dtype=dtype, device=q.device)
    elif isinstance(values, Tensor) and values.shape != q.shape:
        raise ValueError(f"dequantize: out shape must be {list(q.shape)}, got {list(values.shape)}")
    number = _scheme_id("dequantize", "q.scheme", q.scheme)
    _dequantize((q.data, q.scale, q.global_scale, values), (number,), out is not None)
    return values
