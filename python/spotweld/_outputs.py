"""Makes an operator's outputs, or takes the user's. The native code validates their tensors."""

import torch
from torch import Tensor

from spotweld._dispatch import Tensors, require_tensor
from spotweld._quantized import PLAIN_ID, Quantized, Scheme, scheme_id

RESULT_ARGUMENTS: tuple[str, ...] = ("quant_scale", "quant_global_scale", "out!", "out_scale!")
"""The tensors through which a native operator gives a result that may be quantized."""

Quantization = tuple[Scheme | None, Tensor | None, Tensor | None]
"""An operator's `quant`, `quant_scale` and `quant_global_scale`."""


def empty_like(operator: str, x: Tensor) -> Tensor:
    """Contiguous. The usual case avoids keywords, which PyTorch is slow to parse."""
    if type(x) is Tensor and x.is_contiguous():
        return torch.empty_like(x)
    return torch.empty_like(require_tensor(operator, "x", x), memory_format=torch.contiguous_format)


def empty_quantized(operator: str, x: Tensor, scheme: Scheme) -> Quantized:
    require_tensor(operator, "x", x)
    if x.dim() == 0:
        raise ValueError(f"{operator}: x rank must be at least 1, got 0")
    return Quantized.empty(x.shape, scheme, x.device)


def quantized_result(
    operator: str,
    x: Tensor,
    scheme: Scheme,
    static_scale: Tensor | None,
    global_scale: Tensor | None,
    out: object,
) -> tuple[Quantized, Tensors, int]:
    """The result, its RESULT_ARGUMENTS and its scheme's id. After the launch, call `finish`."""
    number = scheme_id(operator, "scheme" if operator == "quantize" else "quant", scheme)
    if out is None:
        out = empty_quantized(operator, x, scheme)
    elif not isinstance(out, Quantized):
        raise ValueError(f"{operator}: out must be a Quantized, got {type(out).__name__}")
    elif scheme_id(operator, "out.scheme", out.scheme) != number:
        raise ValueError(f"{operator}: out.scheme must be {scheme}, got {out.scheme}")
    elif isinstance(x, Tensor) and out.shape != x.shape:
        raise ValueError(f"{operator}: out shape must be {list(x.shape)}, got {list(out.shape)}")
    if global_scale is None:
        global_scale = out.global_scale
    return out, (static_scale, global_scale, out.data, out.scale), number


def result(
    operator: str, x: Tensor, quantization: Quantization, out: Tensor | Quantized | None
) -> tuple[Tensor | Quantized, Tensors, int]:
    """As `quantized_result`, for an operator whose `quant=` may be None."""
    scheme, static_scale, global_scale = quantization
    if scheme is not None:
        return quantized_result(operator, x, scheme, static_scale, global_scale, out)
    if static_scale is not None or global_scale is not None or type(out) is Quantized:
        raise ValueError(
            f"{operator}: quant must be given with scales or a Quantized out, got None"
        )
    plain = empty_like(operator, x) if out is None else out
    return plain, (None, None, plain, None), PLAIN_ID  # type: ignore[return-value]


def finish(result: Tensor | Quantized, global_scale: Tensor | None) -> None:
    """Has a quantized result remember the global scale that it was written with."""
    if global_scale is not None and isinstance(result, Quantized):
        result.global_scale = global_scale
