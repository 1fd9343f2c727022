"""Matrix multiplication, fused with the steps after it."""

import torch
from torch import Tensor

from spotweld import _dispatch

__all__ = ["linear"]

_linear = _dispatch.define(
    "linear", ["x", "weight", "bias", "residual", "out!"], ["int activation"], required=2
)
_ACTIVATIONS = (None, "gelu", "gelu_tanh", "silu")  # In the order of spotweld::Activation.


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, in FP32 with one rounding.

    In a call with up to 16 rows, each row gets the bits that it would get alone.

    Args:
        x: `[..., K]` with any strides, as float32, float16 or bfloat16.
        weight: `[N, K]`, in the dtype of `x`.
        bias: `[N]`, in the dtype of `x` or float32.
        activation: None, "gelu", "gelu_tanh" or "silu".
        residual: Broadcasts to `[..., N]` in all but the last dimension. In the dtype of `x` or
            float32.
        out_dtype: The dtype of `x` or float32. None means that of `out`, or else that of `x`.
        out: Where to write. It may be `residual`.
    """
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"linear: activation must be None, 'gelu', 'gelu_tanh' or 'silu', got {activation!r}"
        )
    if out is None:
        y = _empty_product(x, weight, out_dtype)
    else:
        y = out
        if (
            out_dtype is not None
            and _dispatch.require_tensor("linear", "out", y).dtype != out_dtype
        ):
            raise ValueError(f"linear: out dtype must be out_dtype, {out_dtype}, got {y.dtype}")
    _linear((x, weight, bias, residual, y), (_ACTIVATIONS.index(activation),), out is not None)
    return y


def _empty_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The compiler goes on with its shape before the native code has checked the operands."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        _dispatch.require_tensors("linear", x=x, weight=weight)
    shape, weight_shape = list(x.shape), weight.shape
    if not shape:
        raise ValueError("linear: x rank must be at least 1, got 0")
    if len(weight_shape) != 2 or weight_shape[1] != shape[-1]:
        raise ValueError(
            f"linear: weight shape must be [N, {shape[-1]}] for x of shape {shape}, "
            f"got {list(weight_shape)}"
        )
    shape[-1] = weight_shape[0]
    if dtype is None:  # The usual case avoids keywords, which PyTorch is slow to parse.
        return x.new_empty(shape)
    if dtype not in (x.dtype, torch.float32):
        raise ValueError(f"linear: out_dtype must be that of x or float32, got {dtype!r}")
    return x.new_empty(shape, dtype=dtype)
