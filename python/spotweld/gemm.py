"""Matrix multiplication, fused with the steps after it."""

from itertools import pairwise
from typing import Unpack, overload

import torch
from torch import Tensor

from spotweld._core import dispatch, outputs
from spotweld._core.outputs import Scales
from spotweld._core.quantized import Quantized, require_global_scale
from spotweld._core.scheme import Scheme, scheme_text

__all__ = ["grouped_scaled_mm", "linear", "scaled_mm"]

_linear = dispatch.define("linear")
_scaled_mm = dispatch.define("scaled_mm")
_naive_mm = dispatch.define("naive_scaled_mm")
_naive_grouped_mm = dispatch.define("naive_grouped_scaled_mm")
_grouped_mm = dispatch.define("grouped_scaled_mm")
_OUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # In the order of spotweld::DType.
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
    function = _activation_number("linear", activation)
    if out is None:
        y = _empty_product(x, weight, out_dtype)
    else:
        y = out
        if out_dtype is not None and dispatch.require_tensor("linear", "out", y).dtype != out_dtype:
            raise ValueError(f"linear: out dtype must be out_dtype, {out_dtype}, got {y.dtype}")
    _linear((x, weight, bias, residual, y), (function,), out is not None)
    return y


@overload
def scaled_mm(
    a: Quantized,
    b: Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    quant: None = None,
    out_dtype: torch.dtype = ...,
    out: Tensor | None = None,
) -> Tensor: ...
@overload
def scaled_mm(
    a: Quantized,
    b: Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    quant: Scheme,
    out_dtype: torch.dtype = ...,
    out: Quantized | None = None,
    **scales: Unpack[Scales],
) -> Quantized: ...
@overload
def scaled_mm(
    a: Quantized,
    b: Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    quant: Scheme | None,
    out_dtype: torch.dtype = ...,
    out: Tensor | Quantized | None = None,
    **scales: Unpack[Scales],
) -> Tensor | Quantized: ...
def scaled_mm(
    a: Quantized,
    b: Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """`activation(a @ b.T + bias) + residual` of two quantized tensors' values, rounded once.

    In a call with up to 16 rows, each row gets the bits that it would get alone.

    Args:
        a: `[..., K]`, in any scheme.
        b: `[N, K]`. Its blocks are as wide as those of `a`, unless either has a width of 0.
        bias: `[N]`, as float32, float16 or bfloat16.
        activation: None, "gelu", "gelu_tanh" or "silu".
        residual: Broadcasts to `[..., N]` in all but the last dimension. In any of those dtypes.
        quant: Quantizes the result, to the bytes of `quantize(y, quant)` with the same scales.
            Dynamic E4M3 or E5M2 blocks of 1 x 128, such as `FP8_GROUP`, come out of the matmul's
            own kernel. Any other scheme takes a temporary `y` and a second pass.
        quant_scale, quant_global_scale: `quantize`'s `scale` and `global_scale`. NVFP4 requires
            the second.
        out_dtype: Float32, float16 or bfloat16. With `quant`, it is the dtype of that `y`.
        out: Where to write. A plain one's dtype is used, and it may be `residual`.
    """
    factors, schemes, shape = _factors("scaled_mm", a, b, 2)
    function = _activation_number("scaled_mm", activation)
    dtype = _dtype_number("scaled_mm", out_dtype)
    quantization = (quant, quant_scale, quant_global_scale)
    y: Tensor | Quantized
    if quant is None:
        target = a.data.new_empty(*shape, dtype=out_dtype) if out is None else out
        y, written, scheme = outputs.result("scaled_mm", a.data, quantization, target)
    else:
        y, written, scheme = outputs.quantized_result("scaled_mm", a.data, quantization, out, shape)
        fused = quant_scale is None and _can_fuse(y)
        written += (None if fused else a.data.new_empty(shape, dtype=out_dtype),)
    scalars = (*schemes, function, scheme, dtype)
    _scaled_mm((*factors, bias, residual, *written), scalars, out is not None)
    outputs.finish(y, written)
    return y


def grouped_scaled_mm(
    a: Quantized,
    b: Quantized,
    offsets: Tensor,
    expert_ids: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies rows `offsets[g]` to `offsets[g + 1]` of `a` by `b[expert_ids[g]].T`, for all g.

    It is one launch with no host synchronization, so a CUDA graph can replay it with new routing.
    A bad offset or id raises ValueError: on a GPU, from `spotweld.check()` or a later call.

    Args:
        a: `[T, K]`, in any scheme.
        b: `[E, N, K]`, with blocks as in `scaled_mm`.
        offsets: `[G + 1]`, as int32 or int64, in order from 0 to T. Groups may be empty, and start
            at any row. Rows in no group are zeros in a new output, and are left alone in `out`.
        expert_ids: `[G]`, as int32 or int64. They may repeat, and -1 writes zeros.
        out_dtype: Float32, float16 or bfloat16. Given `out`, its dtype is used.
        out: Where to write, `[T, N]`.
    """
    factors, schemes, shape = _factors("grouped_scaled_mm", a, b, 3)
    if offsets is None or expert_ids is None:
        dispatch.require_tensors("grouped_scaled_mm", offsets=offsets, expert_ids=expert_ids)
    _dtype_number("grouped_scaled_mm", out_dtype)
    y = a.data.new_empty(shape, dtype=out_dtype) if out is None else out
    _grouped_mm((*factors, offsets, expert_ids, y), (*schemes, out is None), out is not None)
    return y


def _naive_scaled_mm(a: Quantized, b: Quantized, out: Tensor) -> Tensor:
    """`scaled_mm` on the kernel that sums each output alone, in FP32 with k ascending."""
    factors, schemes, _ = _factors("naive_scaled_mm", a, b, 2)
    _naive_mm((*factors, out), schemes, True)
    return out


def _naive_grouped_scaled_mm(
    a: Quantized, b: Quantized, offsets: Tensor, expert_ids: Tensor, out: Tensor
) -> Tensor:
    """`grouped_scaled_mm` on that kernel."""
    factors, schemes, _ = _factors("naive_grouped_scaled_mm", a, b, 3)
    _naive_grouped_mm((*factors, offsets, expert_ids, out), schemes, True)
    return out


def _activation_number(operator: str, activation: str | None) -> int:
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"{operator}: activation must be None, 'gelu', 'gelu_tanh' or 'silu', "
            f"got {activation!r}"
        )
    return _ACTIVATIONS.index(activation)


def _dtype_number(operator: str, dtype: torch.dtype) -> int:
    if dtype not in _OUT_DTYPES:
        raise ValueError(
            f"{operator}: out_dtype must be float32, float16 or bfloat16, got {dtype!r}"
        )
    return _OUT_DTYPES.index(dtype)


def _rows_are_evenly_spaced(tensor: Tensor) -> bool:
    axes = [axis for axis in range(tensor.dim() - 1) if tensor.size(axis) != 1]
    return all(tensor.stride(i) == tensor.stride(j) * tensor.size(j) for i, j in pairwise(axes))


def _can_fuse(y: Quantized) -> bool:
    """Uneven rows would cut the matmul into smaller ones, whose sums round differently."""
    if y.scheme.block != (1, 128) or y.scheme.dtype == torch.float8_e4m3fnuz:
        return False
    return y.data.dim() <= 2 or all(map(_rows_are_evenly_spaced, (y.data, y.scale)))


def _factors(
    operator: str, a: Quantized, b: Quantized, b_rank: int
) -> tuple[dispatch.Tensors, tuple[str, str], list[int]]:
    """The tensors and the schemes of both operands, and the shape of its product."""
    if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
        name, wrong = ("b", b) if isinstance(a, Quantized) else ("a", a)
        raise ValueError(f"{operator}: {name} must be a Quantized, got {type(wrong).__name__}")
    schemes = (
        scheme_text(operator, "a.scheme", a.scheme),
        scheme_text(operator, "b.scheme", b.scheme),
    )
    is_microscaled = a.scheme._swizzled or b.scheme._swizzled
    if is_microscaled:
        require_global_scale(operator, "a", a)
        require_global_scale(operator, "b", b)
    shape, b_shape = list(a.data.shape), b.data.shape
    # Logical shapes take longer to find, and only NVFP4 has widths that the native code cannot see.
    plain_match = shape[-1] == b_shape[-1] and not is_microscaled
    if len(b_shape) != b_rank or not (plain_match or a.shape[-1] == b.shape[-1]):
        raise ValueError(
            f"{operator}: b shape must be [{'E, ' * (b_rank - 2)}N, {a.shape[-1]}] for a of shape "
            f"{list(a.shape)}, got {list(b.shape)}"
        )
    shape[-1] = b_shape[-2]
    return (a.data, a.scale, a.global_scale, b.data, b.scale, b.global_scale), schemes, shape


def _empty_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The compiler goes on with its shape before the native code has checked the operands."""
    if (
        not (isinstance(x, Tensor) and isinstance(weight, Tensor))
        or x.is_nested
        or weight.is_nested
    ):
        dispatch.require_tensors("linear", x=x, weight=weight)
    shape, weight_shape = list(x.shape), weight.shape
    if not shape:
        raise ValueError("linear: x rank must be at least 1, got 0")
    if len(weight_shape) != 2 or weight_shape[1] != shape[-1]:
        raise ValueError(
            f"linear: weight shape must be [N, {shape[-1]}] for x of shape {shape}, "
            f"got {list(weight_shape)}"
        )
    shape[-1] = weight_shape[0]
    if dtype is None:  # The usual case avoids keywords and lists, which PyTorch is slow to parse.
        return x.new_empty(*shape)
    if dtype not in (x.dtype, torch.float32):
        raise ValueError(f"linear: out_dtype must be that of x or float32, got {dtype!r}")
    return x.new_empty(shape, dtype=dtype)
