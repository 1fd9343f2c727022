"""Reads FP8 scales in the dtypes and shapes that checkpoints hold them in, with no copy.

What fits no rule is left as it came, for the operator to refuse.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spotweld._core.scales import fp8_scale_shape
from spotweld._core.scheme import SCALE_DTYPES, Scheme


def with_scale_dtype(scheme: Scheme, dtype: torch.dtype) -> Scheme:
    """The FP8 scheme of scales that have this dtype. Bytes are E8M0."""
    if dtype == torch.uint8:
        dtype = torch.float8_e8m0fnu
    if dtype == scheme.scale_dtype or dtype not in SCALE_DTYPES:
        return scheme
    changed = replace(scheme, scale_dtype=dtype)
    # A layout keeps E8M0 scales of 32 values from meaning MXFP8.
    return replace(changed, scale_layout="row_major") if changed._swizzled else changed


def is_usual(scale: Tensor, scheme: Scheme, of: Sequence[int]) -> bool:
    """A quick test that neither function below would change anything."""
    rows, columns = scheme.block
    if columns != 0:
        return scale.ndim == len(of)
    if rows == 0:
        return scale.numel() == 1
    shape = scale.shape
    if len(shape) != len(of) or shape[-1] != 1:
        return False
    return rows != 1 or len(shape) < 3 or shape[-2] == of[-2]


def by_expert(scale: Tensor, scheme: Scheme, of: Sequence[int]) -> Scheme:
    """The scheme with a block for each matrix of a stack, if that is what `scale` has.

    Only FP8_TENSOR takes `[E]` for that. Under FP8_ROW it could be meant as `[N]`.
    """
    if len(of) < 3 or scheme.block not in ((0, 0), (1, 0)):
        return scheme
    trailing_ones = (0, 1, 2) if scheme.block == (0, 0) else (2,)
    fits = list(scale.shape) in [[*of[:-2], *[1] * ones] for ones in trailing_ones]
    return replace(scheme, block=(max(of[-2], 1), 0)) if fits else scheme


def reshaped(scale: Tensor, scheme: Scheme, of: Sequence[int]) -> Tensor:
    """A view with the scheme's shape, if `scale` differs from that only in sizes of 1."""
    shape = fp8_scale_shape(of, scheme)
    if list(scale.shape) == shape or _without_ones(scale.shape) != _without_ones(shape):
        return scale
    return scale.view(shape)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
