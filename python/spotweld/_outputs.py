"""Makes an operator's outputs, or takes the user's. The native code validates their tensors."""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from spotweld._dispatch import Tensors, define, require_tensor
from spotweld._quantized import Quantized
from spotweld._scales import fp8_scale_shape, require_scale
from spotweld._scheme import PLAIN, Scheme, scheme_text

RESULT_ARGUMENTS: tuple[str, ...] = ("quant_scale", "quant_global_scale", "out!", "out_scale!")
"""The tensors through which a native operator gives a result that may be quantized."""

Quantization = tuple[Scheme | None, Tensor | None, Tensor | None]
"""An operator's `quant`, `quant_scale` and `quant_global_scale`."""

launch_quantize = define(
    "quantize",
    ["x", "scale", "global_scale", "out!", "out_scale!"],
    ["str scheme", "bool rounds_maxima"],
)


class Scales(TypedDict, total=False):
    """The keywords that go with `quant=`."""

    quant_scale: Tensor | None
    quant_global_scale: Tensor | None


def empty_like(operator: str, x: Tensor, name: str = "x") -> Tensor:
    """Contiguous. The usual case avoids keywords, which PyTorch is slow to parse."""
    if type(x) is Tensor and x.is_contiguous():
        return torch.empty_like(x)
    return torch.empty_like(
        require_tensor(operator, name, x), memory_format=torch.contiguous_format
    )


def pair(operator: str, out: object, parts: str) -> tuple[Any, Any]:
    """The `out` of an operator with two results. Either may be None."""
    if out is None:
        return None, None
    if isinstance(out, tuple | list) and len(out) == 2:
        return out[0], out[1]
    raise ValueError(f"{operator}: out must be a pair {parts}, got {type(out).__name__}")


def quantized_result(
    operator: str,
    x: Tensor,
    quantization: Quantization,
    out: object,
    shape: Sequence[int] | None = None,
    names: tuple[str, str] = ("quant", "quant_scale"),
) -> tuple[Quantized, Tensors, str]:
    """The result, its RESULT_ARGUMENTS and its scheme's text. After the launch, call `finish`.

    `shape` is the result's, if it is not that of `x`. `names` are the scheme's and the scale's.
    """
    scheme, static_scale, global_scale = quantization
    text = scheme_text(operator, names[0], scheme)
    assert scheme is not None
    if require_tensor(operator, "x", x).dim() == 0:
        raise ValueError(f"{operator}: x rank must be at least 1, got 0")
    shape = list(x.shape if shape is None else shape)
    if out is None:
        out = Quantized.empty(shape, scheme, x.device)
    elif not isinstance(out, Quantized):
        raise ValueError(f"{operator}: out must be a Quantized, got {type(out).__name__}")
    elif scheme_text(operator, "out.scheme", out.scheme) != text:
        raise ValueError(f"{operator}: out.scheme must be {scheme}, got {out.scheme}")
    elif list(out.shape) != shape:
        raise ValueError(f"{operator}: out shape must be {shape}, got {list(out.shape)}")
    else:
        require_scale(operator, "out.scale", out.scale, scheme, shape, x.device)
    if static_scale is not None:
        require_scale(operator, names[1], static_scale, scheme, shape, x.device)
    if global_scale is None:
        global_scale = out.global_scale
    return out, (static_scale, global_scale, out.data, out.scale), text


def result(
    operator: str,
    x: Tensor,
    quantization: Quantization,
    out: Tensor | Quantized | None,
    shape: Sequence[int] | None = None,
) -> tuple[Tensor | Quantized, Tensors, str]:
    """As `quantized_result`, for an operator whose `quant=` may be None."""
    scheme, static_scale, global_scale = quantization
    if scheme is not None:
        q, arguments, text = quantized_result(operator, x, quantization, out, shape)
        if scheme.block[0] == 1 or static_scale is not None or arguments[1] is not None:
            return q, arguments, text
        # These scales depend on several rows, so `finish` quantizes a plain result.
        _require_parts(operator, q, x.device)
        return q, (None, None, x.new_empty(q.shape), None), PLAIN
    if static_scale is not None or global_scale is not None or type(out) is Quantized:
        raise ValueError(
            f"{operator}: quant must be given with scales or a Quantized out, got None"
        )
    if out is None:
        out = empty_like(operator, x) if shape is None else x.new_empty(shape)
    return out, (None, None, out, None), PLAIN  # type: ignore[return-value]


def _require_parts(operator: str, q: Quantized, device: torch.device) -> None:
    """What `finish` would find wrong with `out` only after other outputs had been written."""
    if q.data.dtype not in (q.scheme.dtype, torch.uint8, torch.int32) or q.device != device:
        raise ValueError(
            f"{operator}: out.data must be {q.scheme.dtype} on {device}, "
            f"got {q.data.dtype} on {q.device}"
        )
    shape, got = fp8_scale_shape(q.shape, q.scheme), list(q.scale.shape)
    if got != shape and not (q.scheme.block == (0, 0) and q.scale.numel() == 1):
        raise ValueError(f"{operator}: out.scale shape must be {shape}, got {got}")


def finish(result: Tensor | Quantized, arguments: Tensors) -> None:
    """Completes a quantized result, after the launch that took these RESULT_ARGUMENTS."""
    if isinstance(result, Quantized):
        _, result.global_scale, written, scale = arguments
        if scale is None:
            tensors = (written, None, None, result.data, result.scale)
            launch_quantize(tensors, (result.scheme._text, False), True)
