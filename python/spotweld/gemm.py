"""Matrix multiplication, fused with a bias, an activation and a residual add.

The same call always gives the same bits. In a call with up to 16 rows, each row also gets the bits
that it would get alone, if the operands of both calls are equally aligned. Larger calls sum in
another order, which on a GPU may depend on the number of rows, the strides and the alignment.

The leading dimensions of the input, `residual` and `out` run as one matmul if each tensor's rows
are evenly spaced in memory. Otherwise the call may run as several matmuls, which each read the
weight. That happens, for example, with a `residual` of `[1, S, N]` for an input of `[B, S, K]`.
"""

from itertools import pairwise
from typing import Unpack, overload

import torch
from torch import Tensor

from spotweld._core import dispatch, outputs
from spotweld._core.outputs import Scales
from spotweld._core.quantized import Quantized, require_global_scale
from spotweld._core.scheme import Scheme, scheme_text

__all__ = ["gated_linear", "gated_scaled_mm", "grouped_scaled_mm", "linear", "scaled_mm"]

_linear = dispatch.define("linear")
_gated_linear = dispatch.define("gated_linear")
_scaled_mm = dispatch.define("scaled_mm")
_gated_scaled_mm = dispatch.define("gated_scaled_mm")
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
    """Computes `activation(x @ weight.T + bias) + residual`.

    Float32 inputs are multiplied in full precision, never as TF32. The fast GPU kernels need
    float16 or bfloat16, and contiguous rows of `x` and `weight` that start on multiples of 16
    bytes. On a CPU with AVX-512, bfloat16 uses AMX or AMD's bfloat16 instructions if it can.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, as `nn.Linear` holds it, in the dtype of `x`. The transpose of a `[K, N]`
            matrix is slow on every device, so call `.contiguous()` on it once.
        bias: `[N]`, in the dtype of `x` or float32.
        activation: None, "gelu", "gelu_tanh" or "silu".
        residual: Broadcasts to `[..., N]` in all but the last dimension. It has the dtype of `x` or
            float32.
        out_dtype: The dtype of `x` or float32. Defaults to that of `out`, or else to that of `x`.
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


def gated_linear(
    x: Tensor, weight: Tensor, *, activation: str = "silu", out: Tensor | None = None
) -> Tensor:
    """Computes `activation(gate) * up`, where `gate` and `up` are the halves of `x @ weight.T`.

    This is the first half of a gated MLP, and gives the bits of `swiglu(linear(x, weight))`, or of
    `geglu`. On Hopper, a large 16-bit matmul applies the gate in its own kernel. Any other call
    takes a temporary tensor and a second kernel.

    Args:
        x: `[..., K]`.
        weight: `[2N, K]`, with the gate's rows first, in the dtype of `x`.
        activation: "silu", "gelu" or "gelu_tanh".
        out: Where to write, `[..., N]`.
    """
    function = _gate_number("gated_linear", activation)
    shape = _product_shape("gated_linear", x, weight, parts=2)
    y = x.new_empty(*shape) if out is None else out
    _gated_linear((x, weight, y), (function,), out is not None)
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
    """Computes `activation(dequantize(a) @ dequantize(b).T + bias) + residual`.

    The usual pairs of schemes are `FP8_GROUP` for `a` with `FP8_BLOCK` for `b`, or one scheme for
    both. Any two schemes work if their blocks are equally wide, or if either's blocks span whole
    rows.

    The fast GPU kernels need float8_e4m3fn codes, in blocks that span whole rows or are a multiple
    of 128 wide. Above 16 rows they also need Hopper, contiguous rows that start on multiples of 16
    bytes, and blocks of `b` that span whole rows or are a multiple of 128 high. Everything else,
    including MXFP8 and NVFP4, takes a slower kernel.

    The FP8 tensor cores of Hopper, Ada and RTX Blackwell add less precisely than FP32, so Spotweld
    lets them add only 128 products at a time. On Hopper the relative error is then about 1e-4 for
    normally distributed data at any K, as for `torch._scaled_mm` without fast accumulation. One
    very large product can still swallow the small ones among its 128. Other kernels sum in FP32.

    Args:
        a: `[..., K]`. With MXFP8, NVFP4 or blocks of several rows, each matrix of a batch reads the
            weight again, so flatten `[B, 1, K]` before you quantize it.
        b: `[N, K]`, as `nn.Linear` holds it.
        bias: `[N]`, as float32, float16 or bfloat16.
        activation: None, "gelu", "gelu_tanh" or "silu".
        residual: Broadcasts to `[..., N]` in all but the last dimension. It may have any of the
            three dtypes.
        quant, quant_scale, quant_global_scale: Quantize the result, as the `scheme`, `scale` and
            `global_scale` of `quantize` would. The matmul's own kernel does this for dynamic scales
            in blocks of 1 x 128, such as `FP8_GROUP`, with E4M3 or E5M2 codes and evenly spaced
            output rows. Anything else takes a temporary tensor and a second kernel.
        out_dtype: Float32, float16 or bfloat16. With `quant`, the result is rounded to this dtype
            before it is quantized.
        out: Where to write. It may be `residual`. A plain tensor's dtype overrides `out_dtype`.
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


@overload
def gated_scaled_mm(
    a: Quantized,
    b: Quantized,
    *,
    activation: str = "silu",
    quant: None = None,
    out_dtype: torch.dtype = ...,
    out: Tensor | None = None,
) -> Tensor: ...
@overload
def gated_scaled_mm(
    a: Quantized,
    b: Quantized,
    *,
    activation: str = "silu",
    quant: Scheme,
    out_dtype: torch.dtype = ...,
    out: Quantized | None = None,
    **scales: Unpack[Scales],
) -> Quantized: ...
@overload
def gated_scaled_mm(
    a: Quantized,
    b: Quantized,
    *,
    activation: str = "silu",
    quant: Scheme | None,
    out_dtype: torch.dtype = ...,
    out: Tensor | Quantized | None = None,
    **scales: Unpack[Scales],
) -> Tensor | Quantized: ...
def gated_scaled_mm(
    a: Quantized,
    b: Quantized,
    *,
    activation: str = "silu",
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | Quantized | None = None,
) -> Tensor | Quantized:
    """The form of `gated_linear` for quantized operands.

    It gives the bits of `swiglu(scaled_mm(a, b), quant=quant)`, or of `geglu`. On Hopper, a large
    matmul does all of that in its own kernel, if `N` is a multiple of 128, `out_dtype` has 16 bits
    and `scaled_mm` could write the result itself. Any other call takes a temporary tensor and a
    second kernel.

    Args:
        a: `[..., K]`.
        b: `[2N, K]`, with the gate's rows first. The two schemes must match as for `scaled_mm`.
        activation: "silu", "gelu" or "gelu_tanh".
        quant, quant_scale, quant_global_scale: Quantize the result, as for `scaled_mm`.
        out_dtype: Float32, float16 or bfloat16. The product and the result are rounded to it.
        out: Where to write, `[..., N]`. A plain tensor's dtype overrides `out_dtype`.
    """
    factors, schemes, shape = _factors("gated_scaled_mm", a, b, 2)
    if shape[-1] % 2 != 0:
        raise ValueError(
            f"gated_scaled_mm: b shape must be [2N, {a.shape[-1]}], got {list(b.shape)}"
        )
    shape[-1] //= 2
    function = _gate_number("gated_scaled_mm", activation)
    dtype = _dtype_number("gated_scaled_mm", out_dtype)
    if isinstance(out, Tensor) and out.dtype in _OUT_DTYPES:
        dtype = _OUT_DTYPES.index(out.dtype)
    like = a.data.new_empty(0, dtype=out_dtype)
    quantization = (quant, quant_scale, quant_global_scale)
    y, written, scheme = outputs.result("gated_scaled_mm", like, quantization, out, shape)
    _gated_scaled_mm((*factors, *written), (*schemes, function, scheme, dtype), out is not None)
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
    """Multiplies each group of rows by its own expert's weight, for a mixture of experts.

    Group `g` is `a[offsets[g] : offsets[g + 1]]`, and is multiplied by `b[expert_ids[g]].T`. The
    routing is read on the device, so a CUDA graph can replay the call with new routing.

    Args:
        a: `[T, K]`.
        b: `[E, N, K]`. The two schemes must match as for `scaled_mm`.
        offsets: `[G + 1]`, as int32 or int64, in rising order between 0 and T. Groups may be empty,
            and need no padding. Rows in no group are zeros in a new result, and are left unchanged
            in `out`.
        expert_ids: `[G]`, as int32 or int64, in any order. Ids may repeat, and -1 writes zeros.
        out_dtype: Float32, float16 or bfloat16.
        out: Where to write, `[T, N]`. Its dtype overrides `out_dtype`.

    Raises:
        ValueError: An offset or an id is out of range. On a GPU, see `spotweld.check`.
    """
    factors, schemes, shape = _factors("grouped_scaled_mm", a, b, 3)
    if offsets is None or expert_ids is None:
        dispatch.require_tensors("grouped_scaled_mm", offsets=offsets, expert_ids=expert_ids)
    _dtype_number("grouped_scaled_mm", out_dtype)
    y = a.data.new_empty(shape, dtype=out_dtype) if out is None else out
    _grouped_mm((*factors, offsets, expert_ids, y), (*schemes, out is None), out is not None)
    return y


def _naive_scaled_mm(a: Quantized, b: Quantized, out: Tensor) -> Tensor:
    """Runs `scaled_mm` on MAX's naive kernel, which sums each output in FP32 in order of k."""
    factors, schemes, _ = _factors("naive_scaled_mm", a, b, 2)
    _naive_mm((*factors, out), schemes, True)
    return out


def _naive_grouped_scaled_mm(
    a: Quantized, b: Quantized, offsets: Tensor, expert_ids: Tensor, out: Tensor
) -> Tensor:
    """Runs `grouped_scaled_mm` on MAX's naive kernel."""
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


def _gate_number(operator: str, activation: str) -> int:
    if activation not in _ACTIVATIONS[1:]:
        raise ValueError(
            f"{operator}: activation must be 'gelu', 'gelu_tanh' or 'silu', got {activation!r}"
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
    """Whether the matmul's own kernel can write the quantized output `y`.

    Unevenly spaced rows would split the matmul into smaller ones, whose sums round differently.
    """
    if y.scheme.block != (1, 128) or y.scheme.dtype == torch.float8_e4m3fnuz:
        return False
    return y.data.dim() <= 2 or all(map(_rows_are_evenly_spaced, (y.data, y.scale)))


def _factors(
    operator: str, a: Quantized, b: Quantized, b_rank: int
) -> tuple[dispatch.Tensors, tuple[str, str], list[int]]:
    """Returns the operands' tensors and schemes for the native call, and the product's shape."""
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
    # `Quantized.shape` is slow to compute, so compare the codes' widths first. That is not enough
    # for NVFP4, where the codes do not show whether the width is odd.
    plain_match = shape[-1] == b_shape[-1] and not is_microscaled
    if len(b_shape) != b_rank or not (plain_match or a.shape[-1] == b.shape[-1]):
        raise ValueError(
            f"{operator}: b shape must be [{'E, ' * (b_rank - 2)}N, {a.shape[-1]}] for a of shape "
            f"{list(a.shape)}, got {list(b.shape)}"
        )
    shape[-1] = b_shape[-2]
    return (a.data, a.scale, a.global_scale, b.data, b.scale, b.global_scale), schemes, shape


def _product_shape(operator: str, x: Tensor, weight: Tensor, parts: int = 1) -> list[int]:
    """The shape of the result, if the weight has `parts` rows for each of its columns.

    The checks are in Python because torch.compile uses this shape before the native code runs.
    """
    if (
        not (isinstance(x, Tensor) and isinstance(weight, Tensor))
        or x.is_nested
        or weight.is_nested
    ):
        dispatch.require_tensors(operator, x=x, weight=weight)
    shape, weight_shape = list(x.shape), weight.shape
    if not shape:
        raise ValueError(f"{operator}: x rank must be at least 1, got 0")
    if len(weight_shape) != 2 or weight_shape[1] != shape[-1] or weight_shape[0] % parts != 0:
        raise ValueError(
            f"{operator}: weight shape must be [{parts if parts > 1 else ''}N, {shape[-1]}] "
            f"for x of shape {shape}, got {list(weight_shape)}"
        )
    shape[-1] = weight_shape[0] // parts
    return shape


def _empty_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Allocates the result of `linear`."""
    shape = _product_shape("linear", x, weight)
    if dtype is None:  # The usual case avoids keywords and lists, which PyTorch is slow to parse.
        return x.new_empty(*shape)
    if dtype not in (x.dtype, torch.float32):
        raise ValueError(f"linear: out_dtype must be that of x or float32, got {dtype!r}")
    return x.new_empty(shape, dtype=dtype)
