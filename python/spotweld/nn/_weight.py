"""A quantized weight that other code can read and write as an ordinary tensor of its values."""

from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spotweld._core.scheme import FP8_DTYPES, PRESETS, Scheme
from spotweld.nn._codes import Codes, Wrapper, aten, refuse_values
from spotweld.nn._rounding import requantize
from spotweld.quant import Quantized, dequantize

_COLLECTIVES = ("c10d", "_c10d_functional")


class QuantizedWeight(Wrapper):
    """The `weight` of a `QuantizedLinear`: a tensor of values that stores only codes and scales.

    You do not construct it yourself. The weight and its views behave as follows:

    - A read, such as `F.linear(x, weight)`, `.float()` or `.dequantize()`, dequantizes it for that
      call.
    - A write, such as `copy_`, `+=`, `nn.init` or `torch.distributed.broadcast`, quantizes the
      result into the same memory, so CUDA graphs see it. Unchanged blocks keep their bytes.
    - `weight.data = values` and `layer.weight = Parameter(values)` quantize into new memory, so
      capture any CUDA graph again.
    - Writing an FP8 tensor, `view(dtype)`, using the pieces of `chunk`, other collectives and
      parametrizations raise `ValueError`, and change nothing.
    - While it is sharded, offloaded or on the meta device, any read or write raises `ValueError`,
      but `state_dict` and `load_state_dict` work. After offloading ends, call `layer.to(device)`.

    New values get the codes that `quantize` would give them. Values that are computed from the
    weight itself, as when merging an adapter, are rounded stochastically, because rounding to
    nearest would erase a small change. The result is the same on every run. Each write adds an
    error of about 3%, so keep a plain copy of a weight that you update repeatedly.

    `nbytes` counts the dequantized values. To measure a model's memory, add up the tensors of its
    `state_dict()`.
    """

    __module__ = "spotweld.nn"

    scale: Tensor
    scheme: Scheme
    was_transposed: bool
    """Whether the stock layer held it as `[in, out]`, as GPT-2's do.

    Other code could then mean either layout, so its values are reached only through `as_stock` and
    `dequantize`.
    """

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Codes:  # type: ignore[misc]
        """Returns `Codes`: offloading rebuilds a parameter this way, without its scales."""
        return Codes(data)

    @classmethod
    def _from_quantized(
        cls,
        q: Quantized,
        dtype: torch.dtype,
        view: Tensor | None = None,
        was_transposed: bool = False,
    ) -> Self:
        """Wraps `q`. A view also holds all of `q`, and takes its shape and strides from `view`."""
        self = cls._wrap(
            q.data, q.data.new_empty(q.shape, device="meta") if view is None else view, dtype
        )
        self.scale, self.scheme, self.was_transposed = q.scale, q.scheme, was_transposed
        return self

    def _rewrap(self, q: Quantized, view: Tensor | None = None) -> Self:
        """Wraps `q` with this weight's dtype and layout flag."""
        return self._from_quantized(q, self.dtype, view, self.was_transposed)

    def dequantize(self) -> Tensor:
        """Returns the values as a plain tensor."""
        return self._same_view_of(self._matrix(self.dtype))

    def as_stock(self) -> Tensor:
        """Returns a view to read or write in the layout that the original layer had.

        GPT-2's original weights are `[in, out]`, and its quantized ones are `[out, in]`. A square
        tensor would not show which is meant, so for GPT-2, using `weight` without this view raises
        `ValueError`.
        """
        view: Any = self.t() if self.was_transposed else self.detach()
        view.was_transposed = False
        return cast(Tensor, view)

    def _require_one_layout(self, use: object) -> None:
        if self.was_transposed:
            raise ValueError(
                "QuantizedLinear: weight must be read and written through weight.as_stock(), as it "
                f"is [out, in] and the Conv1D's was [in, out], got {use}"
            )

    def _quantized(self) -> Quantized:
        return Quantized(self.codes, self.scale, self.scheme)

    def _matrix(self, dtype: torch.dtype) -> Tensor:
        is_half = dtype in (torch.float16, torch.bfloat16)
        return dequantize(self._quantized(), dtype if is_half else torch.float32).to(dtype)

    def _same_view_of(self, matrix: Tensor) -> Tensor:
        return matrix.as_strided(self.shape, self.stride(), self.storage_offset())

    def _is_whole(self) -> bool:
        return self.shape == self.codes.shape and self.is_contiguous()

    def _is_interchangeable(self, other: Tensor) -> bool:
        """Whether the codes and scales of `other` can be copied into this weight unchanged."""
        if not isinstance(other, QuantizedWeight) or not (self._is_whole() and other._is_whole()):
            return False
        return other.scheme == self.scheme and other.shape == self.shape

    def _store(self, q: Quantized) -> None:
        self.codes.copy_(q.data)
        self.scale.copy_(q.scale)

    def _write(self, matrix: Tensor) -> None:
        if matrix.numel() > 0 and not matrix.is_meta:
            values = matrix.float() if matrix.dtype == torch.float64 else matrix
            self._store(requantize(values, self._quantized()))

    def _with_values(self, values: Tensor) -> "QuantizedWeight":
        """A weight of this shape and scheme with other values, in new memory on their device."""
        if values.shape != self.shape or not self._is_whole():
            raise ValueError(
                f"QuantizedLinear: weight shape must be {list(self.codes.shape)}, "
                f"got {list(values.shape)}"
            )
        with torch.inference_mode(self.codes.is_inference()):
            weight = self._moved(device=values.device)
        weight.copy_(values.detach())
        return weight

    def _moved(self, **options: Any) -> "QuantizedWeight":
        codes, scale = (aten._to_copy(t, **options) for t in (self.codes, self.scale))
        return self._rewrap(Quantized(codes, scale, self.scheme))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """As with a plain tensor, existing views keep the old memory."""
        other: Any = values if self._is_interchangeable(values) else self._with_values(values)
        self.scale.data = other.scale  # It is also the layer's buffer.
        self._become(self._rewrap(Quantized(other.codes, self.scale, self.scheme)))

    @classmethod
    def _run(cls, function: Any, arguments: Any, keywords: Any) -> Any:
        operator, first = function.overloadpacket, arguments[0]
        if function is aten.view.dtype or torch.Tag.inplace_view in function.tags:
            raise ValueError(
                f"QuantizedLinear: weight must keep its shape and dtype, got {function}. Its codes "
                "are in the layer's quantized_weight."
            )
        if isinstance(first, cls):
            if first._is_whole() and operator in _ON_CODES:
                result = _ON_CODES[operator](*arguments, **keywords)
                if result is not NotImplemented:
                    return result
            if function.is_view:
                return first._view(function, arguments[1:], keywords)
        return _on_values(function, arguments, keywords)

    def _view(self, function: Any, arguments: Any, keywords: Any) -> Any:
        layout = self._same_view_of(self.codes.new_empty(self.codes.shape, device="meta"))
        q = Quantized(self.codes.detach(), self.scale.detach(), self.scheme)
        views = function(layout, *arguments, **keywords)
        return pytree.tree_map(lambda view: self._rewrap(q, view), views)

    def tolist(self) -> Any:
        self._require_one_layout("tolist")
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, as a write to it would not reach the weight."""
        self._require_one_layout("numpy")
        array = self.dequantize().numpy(force=force)
        array.setflags(write=False)
        return array

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        context = (self.scheme, self.dtype, self.storage_offset(), self.was_transposed)
        return ["codes", "scale"], context

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> "QuantizedWeight":
        scheme, dtype, offset, was_transposed = context
        q = Quantized(parts["codes"], parts["scale"], scheme)
        view = torch.empty(q.shape, device="meta").as_strided(shape, strides, offset)
        return QuantizedWeight._from_quantized(q, dtype, view, was_transposed)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._moved() if self._is_whole() else self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the codes as bytes, because `pickle.loads` cannot read an FP8 tensor."""
        if not self._is_whole():
            return self.clone().__reduce_ex__(protocol)
        parts = (self.codes.view(torch.uint8), as_picklable(self.scale))
        return QuantizedWeight._from_bytes, (*parts, self.scheme, self.dtype, self.was_transposed)

    @classmethod
    def _from_bytes(
        cls, codes: Tensor, scale: Tensor, scheme: Scheme, dtype: torch.dtype, was_transposed: bool
    ) -> Self:
        q = Quantized(codes.view(scheme.dtype), scale.view(scheme.scale_dtype), scheme)
        return cls._from_quantized(q, dtype, was_transposed=was_transposed)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight(shape={list(self.shape)}, dtype={self.dtype}, "
            f"scheme={PRESETS.get(self.scheme, self.scheme)}, device='{self.device}')"
        )


def as_picklable(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _on_values(function: Any, arguments: Any, keywords: Any) -> Any:
    """Runs any operator on plain values, and quantizes those that it wrote."""
    targets = pytree.tree_leaves(_written(function, arguments, keywords))
    written = {t.codes.data_ptr(): t for t in targets if isinstance(t, QuantizedWeight)}
    matrices = {address: t._matrix(t.dtype) for address, t in written.items()}
    weights: dict[int, Tensor] = {}
    ignores_layout = bool(written) and _ignores_layout(function, arguments, keywords)

    def plain(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Codes):
            refuse_values(function)
        if not isinstance(tensor, QuantizedWeight):
            if written and tensor.dtype in FP8_DTYPES:
                raise ValueError(
                    f"QuantizedLinear: weight must be written with values, got {tensor.dtype}. "
                    "Give codes to load_state_dict, or to the layer's quantized_weight."
                )
            return tensor
        if not (ignores_layout and tensor._is_whole()):
            tensor._require_one_layout(function)
        if not any(tensor is target for target in targets):
            return tensor.dequantize()
        values = tensor._same_view_of(matrices[tensor.codes.data_ptr()])
        weights[id(values)] = tensor
        return values

    arguments, keywords = pytree.tree_map_only(Tensor, plain, (arguments, keywords))
    result = function(*arguments, **keywords)
    if function.namespace in _COLLECTIVES:
        torch.distributed.Work.unbox(result[1]).wait()
    for address, weight in written.items():
        weight._write(matrices[address])
    return pytree.tree_map_only(Tensor, lambda tensor: weights.get(id(tensor), tensor), result)


def _ignores_layout(function: Any, arguments: Any, keywords: Any) -> bool:
    """Whether a write, such as `zero_` or `mul_` by a number, means the same in either layout."""
    tensors = [t for t in pytree.tree_leaves((arguments, keywords)) if isinstance(t, Tensor)]
    is_pointwise = torch.Tag.pointwise in function.tags or function is aten.zero_.default
    return function.namespace in _COLLECTIVES or (is_pointwise and len(tensors) == 1)


def _written(function: Any, arguments: Any, keywords: Any) -> list[Any]:
    """The arguments that an operator writes. A collective's schema does not say."""
    if function.name() == "c10d::broadcast_":
        return [arguments[0]]
    if function.namespace in _COLLECTIVES:
        raise ValueError(
            f"QuantizedLinear: weight must be sent by broadcast, got {function}. For another "
            "collective, use its dequantize() and copy_."
        )
    declared = function._schema.arguments
    given = dict(zip((a.name for a in declared), arguments, strict=False)) | keywords
    return [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]


def _to_copy(weight: QuantizedWeight, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """A move keeps the codes. A cast dequantizes straight to `dtype`, so it rounds only once."""
    if dtype in (None, weight.dtype):
        return weight._moved(**options)
    if dtype == weight.scheme.dtype:
        return Codes(aten._to_copy(weight.codes, **options))
    weight._require_one_layout(f"a cast to {dtype}")
    return aten._to_copy(weight._matrix(dtype), **options)


def _copy(weight: QuantizedWeight, source: Any, non_blocking: bool = False) -> Any:
    if not weight._is_interchangeable(source):
        return NotImplemented
    weight._store(source._quantized())
    return weight


def _split(weight: QuantizedWeight, size: int, dim: int = 0) -> list[Codes]:
    """Splits the codes, since this is how tensor parallelism and FSDP make their shards."""
    origins = [
        (i, 0) if dim % 2 == 0 else (0, i) for i in range(0, weight.shape[dim] or 1, size or 1)
    ]
    pieces = weight.codes.split(size, dim)
    return [Codes(piece, origin=origin) for piece, origin in zip(pieces, origins, strict=True)]


def _new_zeros(weight: QuantizedWeight, shape: Any, **options: Any) -> Any:
    """Allocates codes, since this is how FSDP allocates a padded shard."""
    is_shard = len(shape) == 2 and any(map(int.__eq__, shape, weight.shape))
    if not is_shard or options.get("dtype") is not None:
        return NotImplemented
    return Codes(weight.codes.new_zeros(shape, **options))


def _pin_memory(weight: QuantizedWeight, *device: Any) -> QuantizedWeight:
    q = Quantized(weight.codes.pin_memory(), weight.scale.pin_memory(), weight.scheme)
    return weight._rewrap(q)


def _record_stream(weight: QuantizedWeight, stream: Any) -> None:
    for part in (weight.codes, weight.scale):
        aten.record_stream(part, stream)


_ON_CODES: dict[Any, Any] = {
    aten._pin_memory: _pin_memory,
    aten._to_copy: _to_copy,
    aten.copy_: _copy,
    aten.is_pinned: lambda weight, *device: weight.codes.is_pinned(),
    aten.new_zeros: _new_zeros,
    aten.record_stream: _record_stream,
    aten.split: _split,
}
"""The operators that run on a whole weight's codes, without dequantizing them."""
