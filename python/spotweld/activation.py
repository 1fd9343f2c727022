"""GELU, softmax, and the gated activations of LLMs' feed-forward layers."""

from typing import Unpack, overload

from torch import Tensor

from spotweld._core import dispatch, outputs
from spotweld._core.outputs import Scales
from spotweld._core.quantized import Quantized
from spotweld._core.scheme import Scheme

__all__ = ["geglu", "gelu", "softmax", "swiglu"]

_gelu = dispatch.define("gelu")
_swiglu = dispatch.define("swiglu")
_geglu = dispatch.define("geglu")
_softmax = dispatch.define("softmax")


@overload
def gelu(
    x: Tensor, approximate: str = ..., *, quant: None = None, out: Tensor | None = None
) -> Tensor: ...
@overload
def gelu(
    x: Tensor,
    approximate: str = ...,
    *,
    quant: Scheme,
    out: Quantized | None = None,
    **scales: Unpack[Scales],
) -> Quantized: ...
def gelu(
    x: Tensor,
    approximate: str = "none",
    *,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """Applies GELU to each element.

    Args:
        x: Any shape.
        approximate: "none" for `x / 2 * (1 + erf(x / sqrt(2)))`, or "tanh" for the tanh formula.
        quant, quant_scale, quant_global_scale: Quantize the result, as the `scheme`, `scale` and
            `global_scale` of `quantize` would.
        out: Where to write. It may be `x`.
    """
    form = _form("gelu", approximate)
    y, written, scheme = outputs.result("gelu", x, (quant, quant_scale, quant_global_scale), out)
    _gelu((x, *written), (scheme, form), out is not None)
    if quant is not None:
        outputs.finish(y, written)
    return y


@overload
def swiglu(
    x: Tensor, dim: int = ..., *, quant: None = None, out: Tensor | None = None
) -> Tensor: ...
@overload
def swiglu(
    x: Tensor,
    dim: int = ...,
    *,
    quant: Scheme,
    out: Quantized | None = None,
    **scales: Unpack[Scales],
) -> Quantized: ...
def swiglu(
    x: Tensor,
    dim: int = -1,
    *,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """Computes `silu(gate) * up` from the two halves of `x`.

    Args:
        x: Its first half along `dim` is `gate`, and its second half is `up`. (`F.glu` gates with
            the second half.) The size along `dim` must be even.
        quant, quant_scale, quant_global_scale: As for `gelu`.
        out: Where to write. It has the shape of one half, and must not overlap `x`.
    """
    quantization = (quant, quant_scale, quant_global_scale)
    y, written, scheme = outputs.result("swiglu", x, quantization, out, _half("swiglu", x, dim))
    _swiglu((x, *written), (scheme, dim), out is not None)
    if quant is not None:
        outputs.finish(y, written)
    return y


@overload
def geglu(
    x: Tensor,
    dim: int = ...,
    approximate: str = ...,
    *,
    quant: None = None,
    out: Tensor | None = None,
) -> Tensor: ...
@overload
def geglu(
    x: Tensor,
    dim: int = ...,
    approximate: str = ...,
    *,
    quant: Scheme,
    out: Quantized | None = None,
    **scales: Unpack[Scales],
) -> Quantized: ...
def geglu(
    x: Tensor,
    dim: int = -1,
    approximate: str = "none",
    *,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """Computes `gelu(gate, approximate) * up`. The other arguments are those of `swiglu`."""
    form = _form("geglu", approximate)
    quantization = (quant, quant_scale, quant_global_scale)
    y, written, scheme = outputs.result("geglu", x, quantization, out, _half("geglu", x, dim))
    _geglu((x, *written), (scheme, dim, form), out is not None)
    if quant is not None:
        outputs.finish(y, written)
    return y


def _form(operator: str, approximate: str) -> int:
    """Returns the value of spotweld::GeluForm for `approximate`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"{operator}: approximate must be 'none' or 'tanh', got {approximate!r}")
    return int(approximate == "tanh")


def _half(operator: str, x: Tensor, dim: int) -> list[int]:
    """Returns the shape of one half of `x`.

    The checks are in Python because torch.compile uses this shape before the native code runs.
    """
    shape = list(dispatch.require_tensor(operator, "x", x).shape)
    dim = dispatch.require_integer(operator, "dim", dim)
    rank = len(shape)
    if rank == 0:
        raise ValueError(f"{operator}: x rank must be at least 1, got 0")
    if not -rank <= dim < rank:
        raise ValueError(f"{operator}: dim must be from {-rank} to {rank - 1}, got {dim}")
    if shape[dim] % 2 != 0:
        raise ValueError(f"{operator}: x shape must be even along dim {dim}, got {shape}")
    shape[dim] //= 2
    return shape


def softmax(
    x: Tensor, dim: int = -1, mask: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Computes `exp(x - max) / sum` along `dim`.

    A row that is all -inf after masking gives zeros, where `torch.softmax` gives NaN. A row with
    NaN or +inf gives NaN. On a GPU, a `dim` whose elements are not adjacent in memory takes a
    slower kernel.

    Args:
        x: Any shape.
        mask: Broadcasts to `x`. A bool mask keeps the elements where it is True, and ignores the
            others even if they are NaN. A mask in float32 or the dtype of `x` is added to `x`.
        out: Where to write. It may be `x`.
    """
    y = outputs.empty_like("softmax", x) if out is None else out
    _softmax((x, mask, y), (dim,), out is not None)
    return y
