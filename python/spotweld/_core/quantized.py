"""A quantized tensor: its codes, its scales and their scheme."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spotweld._core import checkpoint_scales
from spotweld._core.dispatch import require_tensor
from spotweld._core.scales import empty_scale, layout_of, new_strides
from spotweld._core.scheme import PRESETS, Scheme, scheme_text, values_per_byte


class Quantized:
    """A quantized tensor, whose values are `data * scale`, divided by `global_scale` for NVFP4.

    The constructor wraps its arguments without copying, and the operator that uses them checks
    them. A `Quantized` is a pytree. `pickle` and `torch.save` store it, and `torch.load` reads it
    with `weights_only=True` once `spotweld` is imported. The layouts below will not change.

    **FP8 layout.** For values of `[..., M, K]`, `data` has that shape and `scale` is
    `[..., ceil(M / block rows), ceil(K / block columns)]`, with any strides. A scale always
    multiplies, even where a checkpoint calls it `weight_scale_inv`. The constructor also takes
    these shapes from checkpoints:

    - For `FP8_TENSOR`, any tensor of one element.
    - For `FP8_ROW`, `[..., M]` or `[..., 1, M]`.
    - For a stack of experts `[E, M, K]`, one scale for each expert: `[E, 1, 1]` with either of
      those schemes, and also `[E, 1]` or `[E]` with `FP8_TENSOR`. `scheme.block` then becomes
      `(M, 0)`.

    **MXFP8 and NVFP4 layout.** `data` is `[..., M, K]` for MXFP8. For NVFP4 it is
    `[..., M, ceil(K / 2)]`, with the even element in the low four bits. With `C` blocks in a row,
    checkpoints hold the scales as `[..., M, C]`, and operators read those in place. New scales are
    *swizzled* into the layout of Blackwell's matmuls,
    `[..., ceil(M / 128), ceil(C / 4), 32, 4, 4]`, and padded with zeros. The scale of row `t` and
    block `c` is at:

        scale[..., t // 128, c // 4, t % 32, t % 128 // 32, c % 4]

    The number of dimensions tells the two layouts apart, so view another library's swizzled scales
    with this shape. Each batch item is padded separately: to get the scales of one matrix, flatten
    before you quantize. A 1-D tensor is one row. `spotweld.reference.swizzle_scales` and
    `unswizzle_scales` convert between the layouts.

    Args:
        data: The codes, as `scheme.dtype`, uint8 or little-endian int32 words.
        scale: The scales. One-byte scales may be given as uint8. For FP8, any scale dtype is
            accepted, with uint8 meaning E8M0, and the tensor's `scheme` takes that dtype.
        scheme: The format.
        global_scale: For NVFP4, a float32 tensor of one element, which only an `out=` may lack. It
            divides, so pass the reciprocal of ModelOpt's `weight_scale_2`, which multiplies.
        width: The `K` of the values. It is needed only for NVFP4 with an odd `K`.
    """

    __module__ = "spotweld.quant"

    # The global scale that `quantize` derived. While it is still `global_scale`, it suits only the
    # present values, and a write of others must not use it.
    _derived_scale: Tensor | None = None
    # Where it keeps its copy of a global scale that was derived for another tensor.
    _copied_scale: Tensor | None = None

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
        if len(shape := data.shape) == 0:
            raise ValueError("Quantized: data rank must be at least 1, got 0")
        self.data = data
        self.scale = scale
        self.scheme = scheme
        self.global_scale = global_scale
        self._spare_nibble = False
        if not scheme._swizzled:
            if scale.dtype != scheme.scale_dtype:
                self.scheme = checkpoint_scales.with_scale_dtype(scheme, scale.dtype)
            if not checkpoint_scales.is_usual(scale, scheme, shape):
                self.scheme = checkpoint_scales.by_expert(scale, self.scheme, self.shape)
                self.scale = checkpoint_scales.reshaped(scale, self.scheme, self.shape)
        if width is not None and width != (full := self.shape[-1]):
            if values_per_byte(scheme) == 1 or width != full - 1 or width < 0:
                raise ValueError(f"Quantized: width must be that of data, {full}, got {width}")
            self._spare_nibble = True

    @classmethod
    def empty(cls, shape: Sequence[int], scheme: Scheme, device: torch.device | str) -> Self:
        """Allocates a tensor for values of this shape, to pass as an operator's `out=`.

        Under `torch.compile` on the CPU, an MXFP8 `out=` from outside the compiled function needs
        its scales viewed as uint8, because PyTorch 2.11 cannot compile a write of E8M0 there.
        """
        scheme_text("Quantized.empty", "scheme", scheme)
        if len(shape) == 0:
            raise ValueError("Quantized.empty: shape rank must be at least 1, got 0")
        per_byte = values_per_byte(scheme)
        row_bytes = (shape[-1] + per_byte - 1) // per_byte
        data = torch.empty(*shape[:-1], row_bytes, dtype=scheme.dtype, device=device)
        q = cls._of_checked_parts(data, empty_scale(shape, scheme, data), scheme)
        q._spare_nibble = per_byte > 1 and bool(shape[-1] % per_byte)
        return q

    @classmethod
    def _of_checked_parts(cls, data: Tensor, scale: Tensor, scheme: Scheme) -> Self:
        """For parts that are known to fit. The constructor's checks would slow each eager call."""
        q = cls.__new__(cls)
        q.data, q.scale, q.scheme = data, scale, scheme
        q.global_scale, q._spare_nibble = None, False
        return q

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        row_bytes = self.data.shape[-1] * self.data.element_size()
        width = row_bytes * values_per_byte(self.scheme) - int(self._spare_nibble)
        return torch.Size((*self.data.shape[:-1], width))

    @property
    def device(self) -> torch.device:
        """The device of the codes."""
        return self.data.device

    @property
    def scale_layout(self) -> str:
        """The name of the scales' memory layout. For scales of `[M, G]`, it is one of these:

        - "row_major": the strides are `(G, 1)`.
        - "column_major": the strides are `(1, M)`.
        - "tma": the layout that Hopper's matmuls load fastest. For blocks one row high, the strides
          are `(1, M)`, where `M` includes the batch dimensions and is padded to 16 bytes. For
          taller blocks they are `(G, 1)`, with `G` padded. Scales of whole rows have no padding.
        - "swizzled": the layout of new MXFP8 and NVFP4 scales.
        - "strided": anything else.

        DeepGEMM and cuBLAS read the same layouts, so on Hopper you can pass `a.data`, `b.data.T`,
        `a.scale` and `b.scale.T` to `torch._scaled_mm`. It needs float32 scales, a multiple of 4
        rows for `FP8_GROUP`, and a `K` that is a multiple of 512 for `FP8_BLOCK`. Ask for "tma"
        block scales, so that it refuses any other `K`: PyTorch 2.11 would silently misread
        contiguous ones.
        """
        return layout_of(self.scale, self.scheme, self.data)

    def to(self, device: torch.device | str) -> "Quantized":
        """Moves the tensor to `device`. FP8 scales take the layout that new ones have there."""
        if not isinstance(device, torch.device | str):
            raise ValueError(f"Quantized.to: device must be a device, got {device}")
        parts, context = _flatten(self)
        q = _unflatten([part.to(device) for part in parts], context)
        if q.scale is not self.scale and not q.scheme._swizzled and q.scale.ndim > 1:
            strides = new_strides(q.scale.shape, q.scheme, q.scale.is_cuda)
            if list(q.scale.stride()) != strides:
                q.scale = q.scale.new_empty_strided(q.scale.shape, strides).copy_(q.scale)
        return q

    def __repr__(self) -> str:
        name = PRESETS.get(self.scheme, self.scheme)
        return f"Quantized(shape={list(self.shape)}, scheme={name}, device='{self.device}')"

    def __copy__(self) -> "Quantized":
        return _unflatten(*_flatten(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Quantized":
        parts, context = _flatten(self)
        return _unflatten([deepcopy(part, memo) for part in parts], context)

    def __getstate__(self) -> dict[str, Any]:
        """One-byte parts go as uint8, because `pickle.loads` cannot read FP8 or FP4 tensors."""
        parts = {"data": self.data, "scale": self.scale}
        dtypes = {name: part.dtype for name, part in parts.items() if part.itemsize == 1}
        return {
            "version": 2,
            "scheme": self.scheme,
            "width": self.shape[-1],
            "global_scale": self.global_scale,
            "derived": _has_derived_scale(self),
            "dtypes": dtypes,
            **parts,
            **{name: parts[name].view(torch.uint8) for name in dtypes},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        if (version := arguments.pop("version")) not in (1, 2):
            raise ValueError(
                f"Quantized: format version must be 1 or 2, got {version}; update spotweld"
            )
        for name, dtype in arguments.pop("dtypes", {}).items():
            arguments[name] = arguments[name].view(dtype)
        if arguments.pop("derived", False):
            self._derived_scale = _mark_rewritten(arguments["global_scale"])
        Quantized.__init__(self, **arguments)
        if version == 1 and _lacks_global_scale(self):  # In that format, none means 1.
            self.global_scale = torch.ones(1, dtype=torch.float32, device=self.device)


def new_global_scale(like: Tensor) -> Tensor:
    """One that belongs to a single result, and is written again when that is an `out=`."""
    scale: Tensor = _mark_rewritten(like.new_empty(1, dtype=torch.float32))
    return scale


def is_rewritten(global_scale: Tensor) -> bool:
    """Whether it belongs to one result, so that another must not refer to it."""
    return hasattr(global_scale, "_spotweld_rewritten")


def _mark_rewritten(part: Any) -> Any:
    if isinstance(part, Tensor):
        part._spotweld_rewritten = True  # type: ignore[attr-defined]
    return part


def require_global_scale(operator: str, name: str, q: Quantized) -> None:
    """For a tensor that is read. Taking a missing one for 1 would give values of another size."""
    if _lacks_global_scale(q):
        raise ValueError(f"{operator}: {name}.global_scale must be given for NVFP4, got None")


def _lacks_global_scale(q: Quantized) -> bool:
    return q.global_scale is None and values_per_byte(q.scheme) == 2


_PART_NAMES = ("data", "scale", "global_scale")
_Context = tuple[Scheme, bool, bool]


def _has_derived_scale(q: Quantized) -> bool:
    return q._derived_scale is not None and q._derived_scale is q.global_scale


def _flatten(q: Quantized) -> tuple[list[Any], _Context]:
    parts = [q.data, q.scale] if q.global_scale is None else [q.data, q.scale, q.global_scale]
    return parts, (q.scheme, q._spare_nibble, _has_derived_scale(q))


def _flatten_with_keys(q: Quantized) -> tuple[list[tuple[Any, Any]], _Context]:
    parts, context = _flatten(q)
    return [(pytree.GetAttrKey(_PART_NAMES[i]), part) for i, part in enumerate(parts)], context


def _unflatten(parts: Iterable[Any], context: _Context) -> Quantized:
    q = Quantized.__new__(Quantized)  # A pytree's leaves need not be tensors.
    q.data, q.scale, *rest = parts
    q.global_scale = rest[0] if rest else None
    q.scheme, q._spare_nibble, derived = context
    q._derived_scale = _mark_rewritten(q.global_scale) if derived else None
    return q


pytree.register_pytree_node(
    Quantized,
    _flatten,
    _unflatten,
    serialized_type_name="spotweld.quant.Quantized",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([Quantized, Scheme])
