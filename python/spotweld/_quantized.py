"""Quantization schemes, and the tensors that they describe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spotweld._dispatch import require_tensor

_TILE_ROWS = 128
_TILE_BLOCKS = 4


@dataclass(frozen=True)
class Scheme:
    """How values are stored. The operators take `MXFP8` and `NVFP4`.

    Attributes:
        dtype: The type of the stored values.
        block: The rows and columns that share one scale.
        scale_dtype: The type of the scales.
    """

    __module__ = "spotweld.quant"  # Pickles name the public module.

    dtype: torch.dtype
    block: tuple[int, int]
    scale_dtype: torch.dtype

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", tuple(self.block))

    def __reduce__(self) -> tuple[Any, ...]:
        return Scheme, (self.dtype, self.block, self.scale_dtype)


MXFP8 = Scheme(torch.float8_e4m3fn, (1, 32), torch.float8_e8m0fnu)
NVFP4 = Scheme(torch.float4_e2m1fn_x2, (1, 16), torch.float8_e4m3fn)

PLAIN_ID = 0
_SCHEME_IDS = ((MXFP8, 1), (NVFP4, 2))  # As src/bindings/ffi.cpp reads them.


def scheme_id(operator: str, name: str, scheme: object) -> int:
    if isinstance(scheme, Scheme):
        for known, number in _SCHEME_IDS:
            if scheme == known:
                return number
    raise ValueError(f"{operator}: {name} must be MXFP8 or NVFP4, got {scheme}")


def values_per_byte(scheme: Scheme) -> int:
    return 2 if scheme.dtype == torch.float4_e2m1fn_x2 else 1


def empty_scale(shape: Sequence[int], scheme: Scheme, device: torch.device | str) -> Tensor:
    rows = shape[-2] if len(shape) > 1 else 1
    tile_columns = _TILE_BLOCKS * scheme.block[1]
    down = (rows + _TILE_ROWS - 1) // _TILE_ROWS
    across = (shape[-1] + tile_columns - 1) // tile_columns
    return torch.empty(
        (*shape[:-2], down, across, 32, 4, 4), dtype=scheme.scale_dtype, device=device
    )


class Quantized:
    """A quantized `[..., rows, width]` tensor, whose values are `data * scale / global_scale`.

    The parts are wrapped without a copy, and checked by the operator that uses them. It is a
    pytree, and `torch.save` and `torch.load` take it.

    Args:
        data: The codes, as `scheme.dtype`, uint8 or int32 words.
        scale: The block scales, `[..., ceil(rows / 128), ceil(blocks / 4), 32, 4, 4]`, as
            `scheme.scale_dtype` or uint8.
        scheme: `MXFP8` or `NVFP4`.
        global_scale: For NVFP4, one float32. None means 1.
        width: The logical width. Only an odd NVFP4 width needs it, as its last byte is half full.
    """

    __module__ = "spotweld.quant"

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        scheme: Scheme,
        global_scale: Tensor | None = None,
        *,
        width: int | None = None,
    ) -> None:
        require_tensor("Quantized", "data", data)
        require_tensor("Quantized", "scale", scale)
        scheme_id("Quantized", "scheme", scheme)
        if data.dim() == 0:
            raise ValueError("Quantized: data rank must be at least 1, got 0")
        self.data = data
        self.scale = scale
        self.scheme = scheme
        self.global_scale = global_scale
        self._spare_nibble = False
        if width is not None and width != (full := self.shape[-1]):
            if values_per_byte(scheme) == 1 or width != full - 1 or width < 0:
                raise ValueError(f"Quantized: width must be that of data, {full}, got {width}")
            self._spare_nibble = True

    @classmethod
    def empty(cls, shape: Sequence[int], scheme: Scheme, device: torch.device | str) -> Self:
        """An uninitialized tensor of logical shape `shape`, for an operator's `out=`."""
        scheme_id("Quantized.empty", "scheme", scheme)
        if len(shape) == 0:
            raise ValueError("Quantized.empty: shape rank must be at least 1, got 0")
        row_bytes = (shape[-1] + values_per_byte(scheme) - 1) // values_per_byte(scheme)
        data = torch.empty((*shape[:-1], row_bytes), dtype=scheme.dtype, device=device)
        return cls(data, empty_scale(shape, scheme, device), scheme, width=shape[-1])

    @property
    def shape(self) -> torch.Size:
        """The shape of the values that it stands for."""
        row_bytes = self.data.shape[-1] * self.data.element_size()
        width = row_bytes * values_per_byte(self.scheme) - int(self._spare_nibble)
        return torch.Size((*self.data.shape[:-1], width))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def scale_layout(self) -> str:
        """Always "swizzled": tiles of 128 rows by 4 blocks, as docs/quantization.md shows."""
        return "swizzled"

    def to(self, device: torch.device | str) -> "Quantized":
        """The same values on another device."""
        if not isinstance(device, torch.device | str):
            raise ValueError(f"Quantized.to: device must be a device, got {device}")
        parts, context = _flatten(self)
        return _unflatten([part.to(device) for part in parts], context)

    def __repr__(self) -> str:
        name = "NVFP4" if self.scheme == NVFP4 else "MXFP8"
        return f"Quantized(shape={list(self.shape)}, scheme={name}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        parts = {"data": self.data, "scale": self.scale, "global_scale": self.global_scale}
        return {"version": 1, "scheme": self.scheme, "width": self.shape[-1], **parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        if (version := arguments.pop("version")) != 1:
            raise ValueError(f"Quantized: format version must be 1, got {version}; update spotweld")
        Quantized.__init__(self, **arguments)


_PART_NAMES = ("data", "scale", "global_scale")
_Context = tuple[Scheme, bool]


def _flatten(q: Quantized) -> tuple[list[Any], _Context]:
    parts = [q.data, q.scale] if q.global_scale is None else [q.data, q.scale, q.global_scale]
    return parts, (q.scheme, q._spare_nibble)


def _flatten_with_keys(q: Quantized) -> tuple[list[tuple[Any, Any]], _Context]:
    parts, context = _flatten(q)
    return [(pytree.GetAttrKey(_PART_NAMES[i]), part) for i, part in enumerate(parts)], context


def _unflatten(parts: Iterable[Any], context: _Context) -> Quantized:
    q = Quantized.__new__(Quantized)  # A pytree's leaves need not be tensors.
    q.data, q.scale, *rest = parts
    q.global_scale = rest[0] if rest else None
    q.scheme, q._spare_nibble = context
    return q


pytree.register_pytree_node(
    Quantized,
    _flatten,
    _unflatten,
    serialized_type_name="spotweld.quant.Quantized",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([Quantized, Scheme])
