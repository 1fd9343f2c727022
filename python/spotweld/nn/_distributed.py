"""Runs the kernels on each rank's part of a DTensor. All communication is `redistribute`'s.

`torch.distributed.tensor` is slow to import, and some builds lack it. It is reached as an attribute
instead, which is there by the time that a DTensor is.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from spotweld._core.dispatch import is_distributed
from spotweld._core.scales import fp8_scale_shape
from spotweld._core.scheme import Scheme
from spotweld.quant import Quantized, quantize


def _api() -> Any:
    return torch.distributed.tensor


def _split_dims(tensor: Any) -> list[int | None]:
    """For each dimension of the mesh, that of the tensor which it cuts into plain chunks."""
    return [p.dim % tensor.dim() if type(p) is _api().Shard else None for p in tensor.placements]


def _layout(dims: Sequence[int | None]) -> tuple[Any, ...]:
    return tuple(_api().Replicate() if dim is None else _api().Shard(dim) for dim in dims)


def _part(tensor: Any, layout: tuple[Any, ...], mesh: Any) -> Any:
    """This rank's part in that layout. A plain tensor counts as replicated."""
    if not is_distributed(tensor):
        tensor = _api().DTensor.from_local(tensor, mesh, _layout([None] * mesh.ndim))
    if tensor.placements != layout:
        tensor = tensor.redistribute(placements=layout)
    return tensor.to_local()


def _join(part: Tensor, layout: tuple[Any, ...], mesh: Any, shape: Sequence[int]) -> Tensor:
    """The shape is given, as the ranks' parts may be uneven."""
    stride = tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
    from_local: Callable[..., Tensor] = _api().DTensor.from_local
    return from_local(part, mesh, layout, shape=torch.Size(shape), stride=stride)


def whole(tensor: Any) -> Any:
    """All of it, as a plain tensor. In inference mode `full_tensor` fails on a parameter."""
    if not is_distributed(tensor):
        return tensor
    mesh = tensor.device_mesh
    return _part(tensor, _layout([None] * mesh.ndim), mesh)


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_distributed(tensor) else tensor


def map_local(function: Callable[[Any], Any], tensor: Any) -> Any:
    """Puts `function` of this rank's part in its place, with no communication."""
    if not is_distributed(tensor):
        return function(tensor)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        return _join(
            function(tensor.to_local()), tensor.placements, tensor.device_mesh, tensor.shape
        )


def on_elements(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    """An elementwise function. Partial sums are reduced first."""
    if not is_distributed(x):
        return function(x)
    layout, mesh = _layout(_split_dims(x)), x.device_mesh
    return _join(function(_part(x, layout, mesh)), layout, mesh, x.shape)


def on_rows(operator: str, function: Callable[..., Any], *tensors: Any, quant: object) -> Any:
    """A function of whole rows, which are spread over the ranks as the last tensor's are."""
    last = tensors[-1]
    if quant is not None:
        raise ValueError(f"{operator}: quant must be None for a DTensor, got a scheme")
    if not all(is_distributed(t) and t.shape == last.shape for t in tensors):
        got = " and ".join(f"a {type(t).__name__} of {list(t.shape)}" for t in tensors)
        raise ValueError(f"{operator}: x and residual must be DTensors of one shape, got {got}")
    layout = _layout([None if dim == last.dim() - 1 else dim for dim in _split_dims(last)])
    mesh = last.device_mesh
    results = function(*(_part(t, layout, mesh) for t in tensors))
    if isinstance(results, Tensor):
        return _join(results, layout, mesh, last.shape)
    return tuple(_join(result, layout, mesh, last.shape) for result in results)


def _column_layout(x: Any) -> tuple[Any, ...]:
    return _layout([dim if dim == x.dim() - 1 else None for dim in _split_dims(x)])


def columns(x: Any) -> Any:
    """This rank's columns of every row: after a column-parallel projection, its heads."""
    return _part(x, _column_layout(x), x.device_mesh) if is_distributed(x) else x


def from_columns(part: Tensor, like: Any) -> Any:
    """Undoes `columns(like)` for equal parts."""
    if not is_distributed(like):
        return part
    return _api().DTensor.from_local(part, like.device_mesh, _column_layout(like))


def across_columns(norm: Callable[[Tensor], Any], part: Tensor, weight: Any) -> Any:
    """The norm of whole rows, given and giving this rank's columns of a product with `weight`."""
    layout = _layout([part.dim() - 1 if dim == 0 else None for dim in _split_dims(weight)])
    mesh = weight.device_mesh
    y = norm(_join(part, layout, mesh, (*part.shape[:-1], weight.shape[0])))
    if not is_distributed(y):
        raise ValueError(
            "accelerate: a norm across sharded heads must have use_local_output=False, got True"
        )
    return _part(y, layout, mesh)


def linear(
    operator: str, multiply: Callable[[Any, Any, Any], Any], x: Any, weight: Any, bias: Any
) -> Tensor:
    """`multiply(x, weight, bias)` of each rank's parts.

    Where the weight's columns are split the result is Partial, and the first rank adds the bias.
    """
    if not is_distributed(x):
        raise ValueError(
            f"{operator}: x must be a DTensor, as the weight is, got a {type(x).__name__}"
        )
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{operator}: x shape must be [..., {weight.shape[1]}], got {list(x.shape)}"
        )
    mesh, last = x.device_mesh, x.dim() - 1
    splits = _weight_splits(operator, weight, mesh)
    x_dims: list[int | None] = []
    y_layout: list[Any] = []
    for split, dim in zip(splits, _split_dims(x), strict=True):
        if split is None:
            x_dims.append(None if dim == last else dim)
            y_layout += _layout(x_dims[-1:])
        elif split == 0:
            x_dims.append(None)
            y_layout += _layout([last])
        else:
            x_dims.append(last)
            y_layout.append(_api().Partial())
    if bias is not None:
        bias = _part(bias, _layout([0 if split == 0 else None for split in splits]), mesh)
        if any(s == 1 and rank for s, rank in zip(splits, mesh.get_coordinate(), strict=True)):
            bias = None
    y = multiply(_part(x, _layout(x_dims), mesh), local(weight), bias)
    return _join(y, tuple(y_layout), mesh, (*x.shape[:-1], weight.shape[0]))


def _weight_splits(operator: str, weight: Any, mesh: Any) -> list[int | None]:
    if not is_distributed(weight):
        return [None for _ in range(mesh.ndim)]
    if weight.device_mesh != mesh:
        raise ValueError(f"{operator}: x must be on the weight's {weight.device_mesh}, got {mesh}")
    if any(type(p) not in (_api().Shard, _api().Replicate) for p in weight.placements):
        raise ValueError(
            f"{operator}: weight placements must be Shard or Replicate, got {weight.placements}"
        )
    return _split_dims(weight)


def shard_shape(operator: str, weight: Any) -> list[float]:
    """The mean over the ranks, so that all of them accept or refuse it alike."""
    shape = list(weight.shape)
    if is_distributed(weight):
        mesh = weight.device_mesh
        for axis, dim in enumerate(_weight_splits(operator, weight, mesh)):
            if dim is not None:
                shape[dim] /= mesh.size(axis)
    return shape


def require_whole_blocks(
    operator: str, shard: Sequence[float], shape: Sequence[int], scheme: Scheme
) -> None:
    for part, size, block in zip(shard, shape, scheme.block, strict=True):
        if block > 1 and part != size and part % block != 0:
            raise ValueError(
                f"{operator}: weight shards must hold whole FP8 blocks of {scheme.block}, got "
                f"[{shard[0]:g}, {shard[1]:g}] of {list(shape)}. Use FP8_ROW, or fewer ranks."
            )


def _scale_layout(weight: Any, scheme: Scheme) -> tuple[Any, ...]:
    """The weight's, except that a scale which spans a split dimension is on every rank."""
    return _layout([None if d is None or scheme.block[d] == 0 else d for d in _split_dims(weight)])


def local_scale(scale: Any, weight: Any, shape: Sequence[int], scheme: Scheme) -> Any:
    """The scales of this rank's codes. `shape` is the whole weight's.

    They were cut with a weight that was sharded before it was quantized. Else a rank has them all.
    """
    if not is_distributed(weight) and weight.shape == shape:
        return whole(scale)
    if is_distributed(scale) and any(p.is_shard() for p in scale.placements):
        return scale.to_local()
    scale = local(scale)
    if is_distributed(weight):
        mesh = weight.device_mesh
        for axis, dim in enumerate(_split_dims(weight)):
            if dim is not None and scheme.block[dim] != 0:
                size = -(-scale.shape[dim] // mesh.size(axis))
                start = min(size * mesh.get_coordinate()[axis], scale.shape[dim])
                scale = scale.narrow(dim, start, min(size, scale.shape[dim] - start))
        return scale
    for dim, size in enumerate(fp8_scale_shape(weight.shape, scheme)):
        if scheme.block[dim] != 0:
            scale = scale.narrow(dim, weight.origin[dim] // scheme.block[dim], size)
    return scale


def quantize_weight(weight: Any, scheme: Scheme) -> Quantized:
    """The bytes of `quantize`, in blocks or by row, with the codes left where the weight is."""
    if not is_distributed(weight):
        return quantize(weight, scheme)
    mesh, part, dims = weight.device_mesh, weight.to_local(), _split_dims(weight)
    layout, shape = _scale_layout(weight, scheme), fp8_scale_shape(weight.shape, scheme)
    scale = None
    if scheme.block[1] == 0 and 1 in dims:  # The ranks share a row, and so its largest value.
        pending = [
            _api().Partial("max") if d == 1 else p for d, p in zip(dims, layout, strict=True)
        ]
        largest = _join(part.abs().amax(1, keepdim=True).float(), tuple(pending), mesh, shape)
        scale = quantize(_part(largest, layout, mesh), scheme).scale
    q = quantize(part, scheme, scale=scale)
    codes = _join(q.data, weight.placements, mesh, weight.shape)
    return Quantized(codes, _join(q.scale.contiguous(), layout, mesh, shape), scheme)
