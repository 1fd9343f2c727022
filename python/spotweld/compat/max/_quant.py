"""MAX's quantizers, with its scale rules and layouts."""

from math import inf
from numbers import Real

import torch
from torch import Tensor

from spotweld._core import dispatch, outputs
from spotweld._core.scales import fp8_scale_shape
from spotweld._core.scheme import FP8_DTYPES, SCALE_DTYPES, Scheme
from spotweld.compat._static_fp8 import static_output
from spotweld.quant import quantize

_SCALE_UB = 1200.0

_zero_scale = dispatch.define("zero_scale_global_kernel")
_spread_scale = dispatch.define("spread_scale")
_raise_scale = dispatch.define("max_reduction_scale_kernel")
_convert = dispatch.define("convert_e4m3fn_to_e4m3fnuz")


def quantize_static_scaled_fp8(
    out: Tensor, input: Tensor, scale: float | Tensor, scale_is_inverted: bool = True
) -> None:
    """Writes `input * (1 / scale)` to `out`, saturating to the range of its FP8 dtype.

    `scale` is a number, or a float32 tensor of one element on the device of `input`. A tensor saves
    a launch. As in MAX, `scale_is_inverted` has no effect.
    """
    q, given = static_output("quantize_static_scaled_fp8", out, input, scale)
    quantize(input, q.scheme, scale=given, out=q)


def quantize_dynamic_scaled_fp8(
    input: Tensor, group_size: int, out: Tensor, scales: Tensor, scale_ub: float = _SCALE_UB
) -> None:
    """Quantizes each group of each row with its own scale.

    A float32, bfloat16 or float16 scale is `min(amax, scale_ub) / F`, computed in that dtype. The
    codes are `input * (1 / scale)`, so values past `scale_ub` saturate, including infinities. A
    float8_e8m0fnu scale is `max(amax / F, 1e-10)` rounded up, and ignores `scale_ub`.

    Args:
        input: `[M, K]`.
        group_size: The number of columns in a group, or -1 for the whole row.
        out: Receives the codes: `[M, K]`, in an FP8 dtype.
        scales: Receives the scales: `[groups, M]`.
    """
    operator = "quantize_dynamic_scaled_fp8"
    scheme = _grouped_scheme(operator, 2, input, group_size, out, scales, scale_ub)
    _quantize(input, scheme, out, scales.mT)


def batched_quantize_dynamic_scaled_fp8(
    input: Tensor, group_size: int, out: Tensor, scales: Tensor, scale_ub: float = _SCALE_UB
) -> None:
    """Computes `quantize_dynamic_scaled_fp8` for `[B, M, K]`, with scales of `[B, groups, M]`."""
    operator = "batched_quantize_dynamic_scaled_fp8"
    scheme = _grouped_scheme(operator, 3, input, group_size, out, scales, scale_ub)
    _quantize(input, scheme, out, scales.mT)


def quantize_tensor_dynamic_scaled_fp8(
    input: Tensor, group_size: int, out: Tensor, scales: Tensor, scale_ub: float = _SCALE_UB
) -> None:
    """Computes `quantize_dynamic_scaled_fp8` with one scale for the whole tensor.

    That scale is written to every element of `scales`, also when `input` has only one row.
    """
    operator = "quantize_tensor_dynamic_scaled_fp8"
    _grouped_scheme(operator, 2, input, group_size, out, scales, scale_ub)
    scale = scales.new_empty(1)
    _quantize(input, _scheme(out.dtype, (0, 0), scales.dtype, scale_ub), out, scale)
    _spread_scale((scale, scales), (), True)


def zero_scale_global_kernel(scale: Tensor) -> None:
    """Sets a float32 tensor of one element to 0, before `max_reduction_scale_kernel` raises it."""
    _zero_scale((scale,), (), True)


def max_reduction_scale_kernel(
    scale: Tensor, input: Tensor, dtype: torch.dtype = torch.float8_e4m3fn
) -> None:
    """Sets `scale` to `max(scale, amax / F)`, for the `amax` of all of `input`.

    `scale` is a float32 tensor of one element, and starts at 0. Call this for several tensors to
    give them one scale.
    """
    operator = "max_reduction_scale_kernel"
    _require_fp8(operator, "dtype", dtype)
    _raise_scale((input, scale), (_scheme(dtype, (0, 0), torch.float32, inf)._text,), True)


def convert_e4m3fn_to_e4m3fnuz(input: Tensor, out: Tensor) -> None:
    """Copies float8_e4m3fn codes to float8_e4m3fnuz, where they are worth half as much.

    You must double the scales, or use `spotweld.to_e4m3fnuz`, which does. -0 becomes 0, and NaN
    stays NaN. `out` may be a view of `input`.
    """
    _convert((input, out), (), True)


def _scheme(
    dtype: torch.dtype, block: tuple[int, int], scale_dtype: torch.dtype, scale_ub: float
) -> Scheme:
    if scale_dtype == torch.float8_e8m0fnu:
        return Scheme(dtype, block, scale_dtype, power_of_two=True)
    return Scheme(dtype, block, scale_dtype, upper_bound=scale_ub, amax_floor=0, reciprocal=True)


def _require_fp8(operator: str, name: str, dtype: torch.dtype) -> None:
    if dtype not in FP8_DTYPES:
        wanted = "float8_e4m3fn, float8_e4m3fnuz or float8_e5m2"
        raise ValueError(f"{operator}: {name} must be {wanted}, got {dtype}")


def _grouped_scheme(
    operator: str,
    rank: int,
    input: Tensor,
    group_size: int,
    out: Tensor,
    scales: Tensor,
    scale_ub: float,
) -> Scheme:
    """Checks the arguments under MAX's names and layouts."""
    dispatch.require_tensors(operator, input=input, out=out, scales=scales)
    dispatch.require_integer(operator, "group_size", group_size)
    if input.dim() != rank:
        raise ValueError(f"{operator}: input rank must be {rank}, got {input.dim()}")
    if group_size < 1 and group_size != -1:
        raise ValueError(f"{operator}: group_size must be -1 or at least 1, got {group_size}")
    if not (isinstance(scale_ub, (int, float, Real)) and scale_ub > 0):
        raise ValueError(f"{operator}: scale_ub must be a number above 0, got {scale_ub}")
    _require_fp8(operator, "out dtype", out.dtype)
    if out.shape != input.shape:
        raise ValueError(
            f"{operator}: out shape must be {list(input.shape)}, got {list(out.shape)}"
        )
    scheme = _scheme(out.dtype, (1, max(group_size, 0)), scales.dtype, scale_ub)
    *batch, rows, groups = fp8_scale_shape(input.shape, scheme)
    shape = [*batch, groups, rows]
    got = list(scales.shape)
    if got != shape or scales.dtype not in SCALE_DTYPES or scales.device != input.device:
        raise ValueError(
            f"{operator}: scales must be float32, bfloat16, float16 or float8_e8m0fnu, with shape "
            f"{shape} on {input.device}, got {scales.dtype} with shape {got} on {scales.device}"
        )
    return scheme


def _quantize(input: Tensor, scheme: Scheme, out: Tensor, scale: Tensor) -> None:
    rounds_maxima = scheme.scale_dtype != torch.float8_e8m0fnu
    outputs.launch_quantize((input, None, None, out, scale), (scheme._text, rounds_maxima), True)
