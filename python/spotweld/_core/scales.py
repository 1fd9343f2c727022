"""The shapes and strides of a quantized tensor's scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spotweld._core.scheme import SCALE_LAYOUTS, Scheme

_TILE_ROWS = 128
_TILE_BLOCKS = 4
_TMA_BYTES = 16


def fp8_scale_shape(shape: Sequence[int], scheme: Scheme) -> list[int]:
    rows, columns = scheme.block
    if rows == 0 and columns == 0:
        return [1] * len(shape)
    sizes = list(shape)
    sizes[-1] = 1 if columns == 0 else (sizes[-1] + columns - 1) // columns
    if len(sizes) > 1 and rows != 1:
        sizes[-2] = 1 if rows == 0 else (sizes[-2] + rows - 1) // rows
    return sizes


def _strides(sizes: Sequence[int], scheme: Scheme, layout: str) -> list[int]:
    """TMA's lines start on 16 bytes. For blocks one row high they are the columns of one matrix
    that has the rows of all batch items. Otherwise they are rows."""
    rank = len(sizes)
    inner_first = list(range(rank - 1, -1, -1))
    padded_axis = -2
    if layout == "column_major" and rank > 1:
        inner_first[:2] = [rank - 2, rank - 1]
    elif layout == "tma" and scheme.block[0] == 1:
        inner_first = [*inner_first[1:], rank - 1]
        padded_axis = -1
    step = _TMA_BYTES // scheme.scale_dtype.itemsize
    pads = layout == "tma" and scheme.block[1] != 0 and rank > 1
    strides, stride = [1] * rank, 1
    for axis in inner_first:
        if pads and axis == rank + padded_axis:
            stride = (stride + step - 1) // step * step
        strides[axis] = stride
        stride = stride * sizes[axis]
    return strides


def new_strides(sizes: Sequence[int], scheme: Scheme, on_gpu: bool) -> list[int]:
    """Those of new FP8 scales. Unless the scheme has a layout they are contiguous, as files need,
    except for groups on a GPU: its matmul loads one group's scales for many rows at once."""
    rows, columns = scheme.block
    usual = "tma" if columns == 0 or (rows == 1 and on_gpu) else "row_major"
    return _strides(sizes, scheme, scheme.scale_layout or usual)


def empty_scale(shape: Sequence[int], scheme: Scheme, data: Tensor) -> Tensor:
    """On the device of `data`."""
    if not scheme._swizzled:
        sizes = fp8_scale_shape(shape, scheme)
        strides = new_strides(sizes, scheme, data.is_cuda)
        return data.new_empty_strided(sizes, strides, dtype=scheme.scale_dtype)
    rows = shape[-2] if len(shape) > 1 else 1
    tile_columns = _TILE_BLOCKS * scheme.block[1]
    down = (rows + _TILE_ROWS - 1) // _TILE_ROWS
    across = (shape[-1] + tile_columns - 1) // tile_columns
    return data.new_empty((*shape[:-2], down, across, 32, 4, 4), dtype=scheme.scale_dtype)


def layout_of(scale: Tensor, scheme: Scheme, data: Tensor) -> str:
    """The scheme's own layout comes first, as the same strides can be those of several."""
    if scheme._swizzled and scale.ndim != data.ndim:
        return "swizzled"
    scale = torch.atleast_1d(scale)
    for layout in (scheme.scale_layout or "tma", *SCALE_LAYOUTS):
        axes = zip(scale.shape, scale.stride(), _strides(scale.shape, scheme, layout), strict=True)
        if all(size <= 1 or stride == wanted for size, stride, wanted in axes):
            return layout
    return "strided"


def require_scale(
    operator: str, name: str, scale: object, scheme: Scheme, of: Sequence[int], device: torch.device
) -> None:
    """Adds the expected shape to the errors about an FP8 scale that are not about its shape."""
    if scheme._swizzled:
        return
    wanted: object
    got: object
    if not isinstance(scale, Tensor):
        wanted, got = "a tensor", type(scale).__name__
    elif scale.is_nested:
        wanted, got = "a dense tensor", "a nested one"
    elif scale.dtype != scheme.scale_dtype and not (
        scale.dtype == torch.uint8 and scheme.scale_dtype == torch.float8_e8m0fnu
    ):
        name, wanted, got = f"{name} dtype", scheme.scale_dtype, scale.dtype
    elif scale.device != device:
        name, wanted, got = f"{name} device", device, scale.device
    else:
        return
    message = f"{name} must be {wanted}, with shape {fp8_scale_shape(of, scheme)}, got {got}"
    raise ValueError(f"{operator}: {message.replace('torch.', '')}")
