"""Makes an operator's outputs, or takes the user's. The native code validates their tensors."""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from spotweld._core.checkpoint_scales import is_usual, reshaped
from spotweld._core.dispatch import Tensors, define, require_tensor
from spotweld._core.quantized import Quantized, is_rewritten, new_global_scale
from spotweld._core.scales import require_scale
from spotweld._core.scheme import PLAIN, Scheme, scheme_text

Quantization = tuple[Scheme | None, Tensor | None, Tensor | None]
"""An operator's `quant`, `quant_scale` and `quant_global_scale`."""

launch_quantize = define("quantize")


class Scales(TypedDict, total=False):
    """The keywords that go with `quant=`."""

    quant_scale: Tensor | None
    quant_global_scale: Tensor | None


def empty_like(operator: str, x: Tensor, name: str = "x") -> Tensor:
    """Contiguous. The usual case avoids keywords, which PyTorch is slow to parse."""
    try:
        if type(x) is Tensor and x.is_contiguous():
            return torch.empty_like(x)
    except RuntimeError:  # A sparse tensor cannot say. It is refused below.
        pass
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
    """The result, the tensors of a binding's `Result` up to the scratch, and the scheme's text.

    `shape` is the result's, if it is not that of `x`. `names` are the scheme's and the scale's.
    After the launch, call `finish`.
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
        if not (scheme._swizzled or is_usual(static_scale, scheme, shape)):
            static_scale = reshaped(static_scale, scheme, shape)
    if global_scale is None and out.global_scale is not out._derived_scale:
        global_scale = out.global_scale
    return out, (static_scale, global_scale, out.data, out.scale), text


def result(
    operator: str,
    x: Tensor,
    quantization: Quantization,
    out: Tensor | Quantized | None,
    shape: Sequence[int] | None = None,
) -> tuple[Tensor | Quantized, Tensors, str | None]:
    """As `quantized_result`, with the scratch too, for a `quant=` that may be None."""
    scheme, static_scale, global_scale = quantization
    if scheme is not None:
        q, arguments, text = quantized_result(operator, x, quantization, out, shape)
        spans_rows = scheme.block[0] != 1 and static_scale is None
        return q, (*arguments, x.new_empty(q.shape) if spans_rows else None), text
    if static_scale is not None or global_scale is not None or type(out) is Quantized:
        raise ValueError(
            f"{operator}: quant must be given with scales or a Quantized out, got None"
        )
    if out is None:
        out = empty_like(operator, x) if shape is None else x.new_empty(*shape)
    return out, (None, None, out, None, None), PLAIN  # type: ignore[return-value]


def finish(result: Tensor | Quantized, arguments: Tensors) -> None:
    """Has a quantized result refer to its global scale, once the launch has accepted that.

    One that was derived for another result is copied, always to the same memory, which a CUDA graph
    may read.
    """
    if isinstance(result, Quantized):
        scale = arguments[1]
        if scale is not None and scale is not result.global_scale and is_rewritten(scale):
            if result._copied_scale is None:
                result._copied_scale = new_global_scale(scale)
            result._copied_scale.copy_(scale)
            scale = result._copied_scale
        result.global_scale, result._derived_scale = scale, None
