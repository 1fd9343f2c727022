"""Makes an operator's outputs, or takes the user's. The native code validates their tensors."""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from spotweld._dispatch import Tensors, require_tensor
from spotweld._quantized import PLAIN_ID, Quantized, Scheme, scheme_id

RESULT_ARGUMENTS: tuple[str, ...] = ("quant_scale", "quant_global_scale", "out!", "out_scale!")
"""The tensors through which a native operator gives a result that may be quantized."""

Quantization = tuple[Scheme | None, Tensor | None, Tensor | None]
"""An operator's `quant`, `quant_scale` and `quant_global_scale`."""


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
    scheme_name: str = "quant",
) -> tuple[Quantized, Tensors, int]:
    """The result, its RESULT_ARGUMENTS and its scheme's id. After the launch, call `finish`.

    `shape` is the result's, if it is not that of `x`.
    """
    scheme, static_scale, global_scale = quantization
    number = scheme_id(operator, scheme_name, scheme)
    assert scheme is not None
    if require_tensor(operator, "x", x).dim() == 0:
        raise ValueError(f"{operator}: x rank must be at least 1, got 0")
    shape = list(x.shape if shape is None else shape)
    if out is None:
        out = Quantized.empty(shape, scheme, x.device)
    elif not isinstance(out, Quantized):
        raise ValueError(f"{operator}: out must be a Quantized, got {type(out).__name__}")
    elif scheme_id(operator, "out.scheme", out.scheme) != number:
        raise ValueError(f"{operator}: out.scheme must be {scheme}, got {out.scheme}")
    elif list(out.shape) != shape:
        raise ValueError(f"{operator}: out shape must be {shape}, got {list(out.shape)}")
    if global_scale is None:
        global_scale = out.global_scale
    return out, (static_scale, global_scale, out.data, out.scale), number


def result(
    operator: str,
    x: Tensor,
    quantization: Quantization,
    out: Tensor | Quantized | None,
    shape: Sequence[int] | None = None,
) -> tuple[Tensor | Quantized, Tensors, int]:
    """As `quantized_result`, for an operator whose `quant=` may be None."""
    scheme, static_scale, global_scale = quantization
    if scheme is not None:
        return quantized_result(operator, x, quantization, out, shape)
    if static_scale is not None or global_scale is not None or type(out) is Quantized:
        raise ValueError(
            f"{operator}: quant must be given with scales or a Quantized out, got None"
        )
    if out is None:
        out = empty_like(operator, x) if shape is None else x.new_empty(shape)
    return out, (None, None, out, None), PLAIN_ID  # type: ignore[return-value]


def finish(result: Tensor | Quantized, global_scale: Tensor | None) -> None:
    """Has a quantized result remember the global scale that it was written with."""
    if global_scale is not None and isinstance(result, Quantized):
        result.global_scale = global_scale
