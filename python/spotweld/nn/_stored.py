"""Validates and converts the tensors in a `QuantizedLinear`'s state dict.

`weight` holds the FP8 codes and `weight_scale_inv` their multipliers, as in transformers' FP8
checkpoints. A layer with unusual schemes also stores `scheme` and `input_scheme`, as tensors.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from spotweld._core import dispatch, settings
from spotweld._core.scales import fp8_scale_shape, require_scale
from spotweld._core.scheme import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    PRESETS,
    SCALE_DTYPES,
    Scheme,
    scheme_text,
)

NAME = "QuantizedLinear"
SCALE, STATIC_SCALE = "weight_scale_inv", "activation_scale"
NEEDS_SCALES = "_spotweld_needs_scales"
"""The attribute that marks a state dict's codes. A tensor subclass would break torch.compile."""
_DTYPE_FIELDS = ("dtype", "scale_dtype")


def default_input_scheme(scheme: Scheme) -> Scheme:
    return replace(FP8_GROUP, block=(1, scheme.block[1]))


def is_standard(scheme: Scheme, input_scheme: Scheme) -> bool:
    """Whether the schemes follow from the tensors' shapes and dtypes, and need not be stored."""
    is_preset = replace(scheme, scale_dtype=torch.float32) in (FP8_BLOCK, FP8_ROW, FP8_TENSOR)
    return is_preset and input_scheme == default_input_scheme(scheme)


def scheme_to_tensor(scheme: Scheme) -> Tensor:
    """Omits the fields that have their default, so that a later release can add fields."""
    values = {f.name: v for f in fields(scheme) if (v := getattr(scheme, f.name)) != f.default}
    dtypes = {name: str(values[name]).removeprefix("torch.") for name in _DTYPE_FIELDS}
    return settings.to_tensor(values | dtypes)


def scheme_from_tensor(name: str, tensor: Any) -> Scheme:
    values = settings.from_tensor(NAME, name, tensor)
    try:
        scheme = Scheme(**values | {key: getattr(torch, values[key]) for key in _DTYPE_FIELDS})
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{NAME}: {name} must be a Scheme's fields, got {values}") from error
    scheme_text(NAME, name, scheme)
    return scheme


def codes(name: str, tensor: Tensor, scheme: Scheme) -> Tensor:
    if tensor.dtype not in (scheme.dtype, torch.uint8, torch.int32):
        raise ValueError(f"{NAME}: {name} dtype must be {scheme.dtype}, got {tensor.dtype}")
    if tensor.dim() != 2:
        raise ValueError(f"{NAME}: {name} rank must be 2, got {tensor.dim()}")
    return tensor.detach().contiguous().view(scheme.dtype)


def scale(name: str, tensor: Tensor, scheme: Scheme, weight_shape: Sequence[int]) -> Tensor:
    """The scales as a matrix. Checkpoints may have `[N]` per channel, or `[]` per tensor."""
    require_scale(NAME, name, tensor, scheme, weight_shape, tensor.device)
    shape = fp8_scale_shape(weight_shape, scheme)
    flat = scheme.block[1] == 0 and tensor.dim() < 2 and tensor.numel() == shape[0]
    if not flat and list(tensor.shape) != shape:
        raise ValueError(
            f"{NAME}: {name} shape must be {shape} for blocks of {scheme.block} in a "
            f"weight of {list(weight_shape)}, got {list(tensor.shape)}"
        )
    return tensor.detach().reshape(shape).contiguous().view(scheme.scale_dtype)


def with_dtype_of(tensor: Tensor, scheme: Scheme) -> Scheme:
    """`scheme` with the dtype of these scales. Raw bytes leave its scale dtype unchanged."""
    return replace(scheme, scale_dtype=tensor.dtype) if tensor.dtype in SCALE_DTYPES else scheme


def require_block(name: str, block: tuple[int, int], scheme: Scheme) -> None:
    if block != scheme.block:
        raise ValueError(
            f"{NAME}: {name} must be for the layer's blocks of {scheme.block}, got those of {block}"
        )


def require_fp8(name: str, scheme: Scheme) -> None:
    scheme_text(NAME, name, scheme)
    if scheme._swizzled:
        raise ValueError(f"{NAME}: {name} must be an FP8 one, got {PRESETS[scheme]}")


def require_float(name: str, dtype: object) -> None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"{NAME}: {name} must be float32, float16 or bfloat16, got {dtype}")


def require_bias(bias: Tensor, rows: int) -> None:
    require_float("bias dtype", dispatch.require_tensor(NAME, "bias", bias).dtype)
    if bias.shape != (rows,):
        raise ValueError(f"{NAME}: bias shape must be [{rows}], got {list(bias.shape)}")
