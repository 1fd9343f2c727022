"""RMSNorm and LayerNorm, alone and after a residual add."""

from typing import Unpack, overload

from torch import Tensor

from spotweld._core import dispatch, outputs
from spotweld._core.outputs import Scales
from spotweld._core.quantized import Quantized
from spotweld._core.scheme import Scheme

_rmsnorm = dispatch.define("rmsnorm")
_layernorm = dispatch.define("layernorm")
_add_rmsnorm = dispatch.define("add_rmsnorm")
_add_layernorm = dispatch.define("add_layernorm")


@overload
def rmsnorm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    weight_offset: float = ...,
    quant: None = None,
    out: Tensor | None = None,
) -> Tensor: ...
@overload
def rmsnorm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    weight_offset: float = ...,
    quant: Scheme,
    out: Quantized | None = None,
    **scales: Unpack[Scales],
) -> Quantized: ...
def rmsnorm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """Computes `x / sqrt(mean(x * x) + eps) * (weight + weight_offset)`.

    Args:
        x: `[..., H]`.
        weight: `[H]`, in the dtype of `x` or float32.
        weight_offset: Added to the weight in FP32. Pass 1.0 for Gemma's norm.
        quant, quant_scale, quant_global_scale: Quantize the result, as the `scheme`, `scale` and
            `global_scale` of `quantize` would.
        out: Where to write. It may be `x`.
    """
    y, written, scheme = outputs.result("rmsnorm", x, (quant, quant_scale, quant_global_scale), out)
    _rmsnorm((x, weight, *written), (scheme, eps, weight_offset), out is not None)
    if quant is not None:
        outputs.finish(y, written)
    return y


@overload
def layernorm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: None = None,
    out: Tensor | None = None,
) -> Tensor: ...
@overload
def layernorm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: Scheme,
    out: Quantized | None = None,
    **scales: Unpack[Scales],
) -> Quantized: ...
def layernorm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """Computes `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`.

    `bias` is `[H]`, in the dtype of `x` or float32. The other arguments are those of `rmsnorm`.
    """
    y, written, scheme = outputs.result(
        "layernorm", x, (quant, quant_scale, quant_global_scale), out
    )
    _layernorm((x, weight, bias, *written), (scheme, eps), out is not None)
    if quant is not None:
        outputs.finish(y, written)
    return y


@overload
def add_rmsnorm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    weight_offset: float = ...,
    quant: None = None,
    out: tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_rmsnorm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    weight_offset: float = ...,
    quant: Scheme,
    out: tuple[Tensor | None, Quantized | None] | None = None,
    **scales: Unpack[Scales],
) -> tuple[Tensor, Quantized]: ...
def add_rmsnorm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: tuple[Tensor | None, Tensor | Quantized | None] | None = None,
) -> tuple[Tensor, Tensor | Quantized]:
    """Returns `r = x + residual` and `rmsnorm(r)`.

    The other arguments are those of `rmsnorm`, and `quant` applies only to the norm.

    Args:
        residual: Has the shape and dtype of `x`.
        out: A buffer for each result. Either may be None, `x` or `residual`. To work in place, pass
            `(residual, x)`.
    """
    quantization = (quant, quant_scale, quant_global_scale)
    return _add(
        "add_rmsnorm", _add_rmsnorm, (x, residual, weight), (eps, weight_offset), quantization, out
    )


@overload
def add_layernorm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: None = None,
    out: tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_layernorm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: Scheme,
    out: tuple[Tensor | None, Quantized | None] | None = None,
    **scales: Unpack[Scales],
) -> tuple[Tensor, Quantized]: ...
def add_layernorm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: tuple[Tensor | None, Tensor | Quantized | None] | None = None,
) -> tuple[Tensor, Tensor | Quantized]:
    """Returns `r = x + residual` and `layernorm(r)`. See `add_rmsnorm` for `residual` and `out`."""
    quantization = (quant, quant_scale, quant_global_scale)
    return _add(
        "add_layernorm", _add_layernorm, (x, residual, weight, bias), (eps,), quantization, out
    )


def _add(
    operator: str,
    launch: dispatch.Launch,
    inputs: tuple[Tensor, *dispatch.Tensors],
    scalars: dispatch.Scalars,
    quantization: outputs.Quantization,
    out: object,
) -> tuple[Tensor, Tensor | Quantized]:
    r, y = (None, None) if out is None else outputs.pair(operator, out, "(residual_out, y)")
    if r is None:
        r = outputs.empty_like(operator, inputs[0])
    y, written, scheme = outputs.result(operator, inputs[0], quantization, y)
    launch((*inputs, r, *written), (scheme, *scalars), out is not None)
    outputs.finish(y, written)
    return r, y
