"""The general gated residual sum and modulated LayerNorm."""

from typing import Any, TypedDict, Unpack, overload

from torch import Tensor, empty_like, strided

from spotweld._core import dispatch, outputs
from spotweld._core.dispatch import Tensors
from spotweld._core.quantized import Quantized
from spotweld._core.scheme import PLAIN, Scheme

_modulated_layernorm = dispatch.define("modulated_layernorm")
_gated_residual = dispatch.define("gated_residual")


class _Operands(TypedDict, total=False):
    residual: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    gate_bias: Tensor | None
    scale_bias: Tensor | None
    shift_bias: Tensor | None
    input_scale: Tensor | None


@overload
def modulated_layernorm(
    x: Tensor,
    *,
    eps: float = ...,
    quant: None = None,
    out: tuple[Tensor | None, Tensor | None] | None = None,
    **operands: Unpack[_Operands],
) -> tuple[Tensor, Tensor]: ...


@overload
def modulated_layernorm(
    x: Tensor,
    *,
    eps: float = ...,
    quant: Scheme,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: tuple[Tensor | None, Quantized | None] | None = None,
    **operands: Unpack[_Operands],
) -> tuple[Tensor, Quantized]: ...


def modulated_layernorm(
    x: Tensor,
    *,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate_bias: Tensor | None = None,
    scale_bias: Tensor | None = None,
    shift_bias: Tensor | None = None,
    input_scale: Tensor | None = None,
    eps: float = 1e-6,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: tuple[Tensor | None, Tensor | Quantized | None] | None = None,
) -> tuple[Tensor, Tensor | Quantized]:
    """Computes a diffusion transformer's gated residual sum `r` and its modulated LayerNorm `y`.

    Terms that you do not pass are left out of this formula:

        r = residual + x * (gate + gate_bias) * input_scale
        n = (r - mean(r)) / sqrt(var(r) + eps)
        y = (n * weight + bias) * (1 + scale + scale_bias) + shift + shift_bias

    Args:
        x: `[..., H]`.
        residual: Has the shape and dtype of `x`.
        gate, scale, shift: Broadcast to `x` in all but the last dimension. For an `x` of
            `[B, S, H]`, use `[B, 1, H]` for each batch item and `[1, S, H]` for each token.
            `[S, H]` means the latter, and is refused as ambiguous when B equals S. They have the
            dtype of `x` or float32. Float32 with a 16-bit `x` takes a slower GPU kernel.
        weight, bias: `[H]`, optionally with leading sizes of 1, in the dtype of `x` or float32.
        gate_bias, scale_bias, shift_bias: Like `weight`. Each requires the term that it is added
            to.
        input_scale: A float32 tensor of one element, on the device of `x`.
        quant, quant_scale, quant_global_scale: Quantize `y`, as for `rmsnorm`.
        out: A buffer for `r` and one for `y`. Either may be None, `x` or `residual`.

    Returns:
        `(r, y)`, in the dtype of `x`. With no `residual`, `gate` or `input_scale`, `r` is a copy of
            `x`. To avoid that copy, pass `out=(x, None)`, which leaves `x` unwritten.
    """
    terms = (x, residual, gate, gate_bias, input_scale)
    modulation = (weight, bias, scale, scale_bias, shift, shift_bias)
    if out is None and quant is None and quant_scale is None and quant_global_scale is None:
        return norm_into_new(x, terms + modulation, eps)
    r, y = outputs.pair("modulated_layernorm", out, "(residual_out, y)")
    quantization = (quant, quant_scale, quant_global_scale)
    sum_is_x = residual is None and gate is None and input_scale is None
    # Skip writing `r` when it is just `x`. A plain `y` must still take the full path, whose overlap
    # check refuses a `y` that is a view of `x`.
    if r is x and sum_is_x and not isinstance(y, Tensor):
        return norm_into(x, terms + modulation, eps, quantization, False, None, y)
    return norm_into(x, terms + modulation, eps, quantization, True, r, y)


def norm_into(
    x: Tensor,
    inputs: Tensors,
    eps: float,
    quantization: outputs.Quantization,
    wants_sum: bool,
    r: Tensor | None,
    y: Tensor | Quantized | None,
) -> tuple[Tensor, Any]:
    """Runs `modulated_layernorm` for a wrapper. Passing keywords would add a tenth to the cost."""
    user_outputs = r is not None or y is not None
    if r is None and wants_sum:
        r = outputs.empty_like("modulated_layernorm", x)
    y, y_arguments, scheme = outputs.result("modulated_layernorm", x, quantization, y)
    _modulated_layernorm((*inputs, r, *y_arguments), (scheme, eps), user_outputs)
    outputs.finish(y, y_arguments)
    return x if r is None else r, y


def norm_into_new(x: Tensor, inputs: Tensors, eps: float) -> tuple[Tensor, Tensor]:
    """The fast path for the usual call, which allocates two unquantized outputs."""
    usual = type(x) is Tensor and x.layout is strided and x.is_contiguous()
    r = empty_like(x) if usual else outputs.empty_like("modulated_layernorm", x)
    y = empty_like(r)
    _modulated_layernorm((*inputs, r, None, None, y, None, None), (PLAIN, eps), False)
    return r, y


def gated_residual(
    x: Tensor,
    residual: Tensor,
    gate: Tensor,
    *,
    gate_bias: Tensor | None = None,
    input_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes `residual + x * (gate + gate_bias) * input_scale`, with no norm after it.

    The arguments are those of `modulated_layernorm`. `out` may be `x` or `residual`.
    """
    if residual is None or gate is None:
        dispatch.require_tensors("gated_residual", residual=residual, gate=gate)
    r = outputs.empty_like("gated_residual", x) if out is None else out
    _gated_residual((x, residual, gate, gate_bias, input_scale, r), (), out is not None)
    return r
