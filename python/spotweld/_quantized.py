"""A quantized tensor: its codes, its scales and their scheme."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spotweld._dispatch import require_tensor
from spotweld._scales import empty_scale, layout_of
from spotweld._scheme import FLOAT_SCALE_DTYPES, PRESETS, Scheme, scheme_text, values_per_byte


class Quantized:
    """A quantized `[..., rows, width]` tensor, whose values are `data * scale / global_scale`.

    The parts are wrapped without a copy, and checked by the operator that uses them. It is a
    pytree, and `torch.save` and `torch.load` take it.

    Args:
        data: The codes, as `scheme.dtype`, uint8 or int32 words.
        scale: As `scheme.scale_dtype`, or uint8 if that is one byte. For FP8 it is
            `[..., blocks down, blocks across]` with any strides, or one element for a whole tensor.
            Otherwise it is `[..., ceil(rows / 128), ceil(blocks / 4), 32, 4, 4]`.
        scheme: If its scales are float32, bfloat16 or float16, `scale` may be any of those, and
            the tensor's scheme is then one that says so.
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
        scheme_text("Quantized", "scheme", scheme)
        if data.dim() == 0:
            raise ValueError("Quantized: data rank must be at least 1, got 0")
        if scale.dtype != scheme.scale_dtype and (
            scale.dtype in FLOAT_SCALE_DTYPES and scheme.scale_dtype in FLOAT_SCALE_DTYPES
        ):
            scheme = replace(scheme, scale_dtype=scale.dtype)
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
        scheme_text("Quantized.empty", "scheme", scheme)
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
        """One of "swizzled" (MXFP8 and NVFP4), "tma", "row_major", "column_major" and "strided"."""
        return layout_of(self.scale, self.scheme)

    def to(self, device: torch.device | str) -> "Quantized":
        """The same values on another device."""
        if not isinstance(device, torch.device | str):
            raise ValueError(f"Quantized.to: device must be a device, got {device}")
        parts, context = _flatten(self)
        q = _unflatten([part.to(device) for part in parts], context)
        if q.scale_layout != self.scale_layout != "strided":  # The padding was dropped.
            q.scale = q.scale.new_empty_strided(q.scale.shape, self.scale.stride()).copy_(q.scale)
        return q

    def __repr__(self) -> str:
        name = PRESETS.get(self.scheme, self.scheme)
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
