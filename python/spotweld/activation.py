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
    """GELU of each element.

    Args:
        x: Any shape and strides, as float32, float16 or bfloat16.
        approximate: "none" for `x / 2 * (1 + erf(x / sqrt(2)))`, or "tanh" for the tanh form.
        quant: Quantizes the result, to the bytes of `quantize(y, quant)` with the same scales.
        quant_scale, quant_global_scale: `quantize`'s `scale` and `global_scale`. NVFP4 requires
            the second.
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
    """`silu(gate) * up`, where `gate` is the first half of `x` along `dim` and `up` the second.

    The keywords are those of `gelu`, but `out` has the shape of a half and lies apart from `x`.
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
    """`gelu(gate, approximate) * up`, with the halves and keywords of `swiglu`."""
    form = _form("geglu", approximate)
    quantization = (quant, quant_scale, quant_global_scale)
    y, written, scheme = outputs.result("geglu", x, quantization, out, _half("geglu", x, dim))
    _geglu((x, *written), (scheme, dim, form), out is not None)
    if quant is not None:
        outputs.finish(y, written)
    return y


def _form(operator: str, approximate: str) -> int:
    """The value of spotweld::GeluForm."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"{operator}: approximate must be 'none' or 'tanh', got {approximate!r}")
    return int(approximate == "tanh")


def _half(operator: str, x: Tensor, dim: int) -> list[int]:
    """The shape of a half. The compiler goes on with it before the native code has checked `x`."""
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
    """`exp(x - max) / sum` along `dim`, in one launch.

    A row with nothing left but -inf gives zeros, where `torch.softmax` gives NaN.

    Args:
        x: Any shape and strides, as float32, float16 or bfloat16.
        mask: Broadcasts to `x`, with no copy. A bool mask keeps the elements where it is True, and
            ignores the others even if they are NaN. One of float32 or the dtype of `x` is added.
        out: Where to write. It may be `x`.
    """
    y = outputs.empty_like("softmax", x) if out is None else out
    _softmax((x, mask, y), (dim,), out is not None)
    return y
