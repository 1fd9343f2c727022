"""Runs the kernels on each rank's shard of a DTensor. Only `redistribute` communicates.

`torch.distributed.tensor` is slow to import and some builds lack it, so this module never imports
it. Whoever made the DTensor already has.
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


def _dtensor() -> Any:
    return torch.distributed.tensor


def _shard_dims(tensor: Any) -> list[int | None]:
    """For each mesh dimension, the tensor dimension that it shards with `Shard`, or None."""
    return [
        p.dim % tensor.dim() if type(p) is _dtensor().Shard else None for p in tensor.placements
    ]


def _placements(dims: Sequence[int | None]) -> tuple[Any, ...]:
    return tuple(_dtensor().Replicate() if dim is None else _dtensor().Shard(dim) for dim in dims)


def _to_local(tensor: Any, layout: tuple[Any, ...], mesh: Any) -> Any:
    """This rank's shard under the given placements. A plain tensor counts as replicated."""
    if not is_distributed(tensor):
        tensor = _dtensor().DTensor.from_local(tensor, mesh, _placements([None] * mesh.ndim))
    if tensor.placements != layout:
        tensor = tensor.redistribute(placements=layout)
    return tensor.to_local()


def _from_local(part: Tensor, layout: tuple[Any, ...], mesh: Any, shape: Sequence[int]) -> Tensor:
    """Builds a DTensor from shards. They may be uneven, so the full shape must be given."""
    stride = tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
    from_local: Callable[..., Tensor] = _dtensor().DTensor.from_local
    return from_local(part, mesh, layout, shape=torch.Size(shape), stride=stride)


def gathered(tensor: Any) -> Any:
    """The full tensor on this rank. `full_tensor` fails on a parameter in inference mode."""
    if not is_distributed(tensor):
        return tensor
    mesh = tensor.device_mesh
    return _to_local(tensor, _placements([None] * mesh.ndim), mesh)


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_distributed(tensor) else tensor


def map_local(function: Callable[[Any], Any], tensor: Any) -> Any:
    """Applies `function` to this rank's shard and keeps the placements, with no communication."""
    if not is_distributed(tensor):
        return function(tensor)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        return _from_local(
            function(tensor.to_local()), tensor.placements, tensor.device_mesh, tensor.shape
        )


def map_elements(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    """Applies an elementwise function. Partial sums are reduced first."""
    if not is_distributed(x):
        return function(x)
    layout, mesh = _placements(_shard_dims(x)), x.device_mesh
    return _from_local(function(_to_local(x, layout, mesh)), layout, mesh, x.shape)


def map_rows(operator: str, function: Callable[..., Any], *tensors: Any, quant: object) -> Any:
    """Applies a function that needs whole rows. The last tensor decides which rank has which."""
    last = tensors[-1]
    if quant is not None:
        raise ValueError(f"{operator}: quant must be None for a DTensor, got a scheme")
    if not all(is_distributed(t) and t.shape == last.shape for t in tensors):
        got = " and ".join(f"a {type(t).__name__} of {list(t.shape)}" for t in tensors)
        raise ValueError(f"{operator}: x and residual must be DTensors of one shape, got {got}")
    layout = _placements([None if dim == last.dim() - 1 else dim for dim in _shard_dims(last)])
    mesh = last.device_mesh
    results = function(*(_to_local(t, layout, mesh) for t in tensors))
    if isinstance(results, Tensor):
        return _from_local(results, layout, mesh, last.shape)
    return tuple(_from_local(result, layout, mesh, last.shape) for result in results)


def _column_placements(x: Any) -> tuple[Any, ...]:
    return _placements([dim if dim == x.dim() - 1 else None for dim in _shard_dims(x)])


def local_columns(x: Any) -> Any:
    """This rank's columns of every row. After a column-parallel projection, they are its heads."""
    return _to_local(x, _column_placements(x), x.device_mesh) if is_distributed(x) else x


def from_local_columns(part: Tensor, like: Any) -> Any:
    """The inverse of `local_columns(like)`, for shards of equal size."""
    if not is_distributed(like):
        return part
    return _dtensor().DTensor.from_local(part, like.device_mesh, _column_placements(like))


def norm_across_ranks(norm: Callable[[Tensor], Any], part: Tensor, weight: Any) -> Any:
    """Normalizes whole rows whose columns are sharded, and returns this rank's columns.

    `part` is the local output of the column-parallel layer that has `weight`.
    """
    layout = _placements([part.dim() - 1 if dim == 0 else None for dim in _shard_dims(weight)])
    mesh = weight.device_mesh
    y = norm(_from_local(part, layout, mesh, (*part.shape[:-1], weight.shape[0])))
    if not is_distributed(y):
        raise ValueError(
            "accelerate: a norm across sharded heads must have use_local_output=False, got True"
        )
    return _to_local(y, layout, mesh)


def linear(
    operator: str, multiply: Callable[[Any, Any, Any], Any], x: Any, weight: Any, bias: Any
) -> Tensor:
    """Runs `multiply(x, weight, bias)` on each rank's shards.

    A row-parallel layer gives a `Partial` result, so only the first rank adds the bias.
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
    splits = _weight_shard_dims(operator, weight, mesh)
    x_dims: list[int | None] = []
    y_layout: list[Any] = []
    for split, dim in zip(splits, _shard_dims(x), strict=True):
        if split is None:
            x_dims.append(None if dim == last else dim)
            y_layout += _placements(x_dims[-1:])
        elif split == 0:
            x_dims.append(None)
            y_layout += _placements([last])
        else:
            x_dims.append(last)
            y_layout.append(_dtensor().Partial())
    if bias is not None:
        bias = _to_local(bias, _placements([0 if split == 0 else None for split in splits]), mesh)
        if any(s == 1 and rank for s, rank in zip(splits, mesh.get_coordinate(), strict=True)):
            bias = None
    y = multiply(_to_local(x, _placements(x_dims), mesh), local(weight), bias)
    return _from_local(y, tuple(y_layout), mesh, (*x.shape[:-1], weight.shape[0]))


def _weight_shard_dims(operator: str, weight: Any, mesh: Any) -> list[int | None]:
    if not is_distributed(weight):
        return [None for _ in range(mesh.ndim)]
    if weight.device_mesh != mesh:
        raise ValueError(f"{operator}: x must be on the weight's {weight.device_mesh}, got {mesh}")
    if any(type(p) not in (_dtensor().Shard, _dtensor().Replicate) for p in weight.placements):
        raise ValueError(
            f"{operator}: weight placements must be Shard or Replicate, got {weight.placements}"
        )
    return _shard_dims(weight)


def shard_shape(operator: str, weight: Any) -> list[float]:
    """The mean shape of the shards, so that a check on it has the same result on every rank."""
    shape = list(weight.shape)
    if is_distributed(weight):
        mesh = weight.device_mesh
        for axis, dim in enumerate(_weight_shard_dims(operator, weight, mesh)):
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


def _scale_placements(weight: Any, scheme: Scheme) -> tuple[Any, ...]:
    """The weight's placements, but replicated where one scale spans a sharded dimension."""
    return _placements(
        [None if d is None or scheme.block[d] == 0 else d for d in _shard_dims(weight)]
    )


def local_scale(scale: Any, weight: Any, shape: Sequence[int], scheme: Scheme) -> Any:
    """The scales of this rank's codes. `shape` is that of the full weight.

    If the weight was sharded first and quantized afterwards, the scales are sharded with it.
    Otherwise every rank has all the scales, and this function slices them.
    """
    if not is_distributed(weight) and weight.shape == shape:
        return gathered(scale)
    if is_distributed(scale) and any(p.is_shard() for p in scale.placements):
        return scale.to_local()
    scale = local(scale)
    if is_distributed(weight):
        mesh = weight.device_mesh
        for axis, dim in enumerate(_shard_dims(weight)):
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
    """Gives the same bytes as `quantize`, by block or by row, without gathering the weight."""
    if not is_distributed(weight):
        return quantize(weight, scheme)
    mesh, part, dims = weight.device_mesh, weight.to_local(), _shard_dims(weight)
    layout, shape = _scale_placements(weight, scheme), fp8_scale_shape(weight.shape, scheme)
    scale = None
    if scheme.block[1] == 0 and 1 in dims:  # A row spans ranks, so its amax is reduced.
        pending = [
            _dtensor().Partial("max") if d == 1 else p for d, p in zip(dims, layout, strict=True)
        ]
        amax = _from_local(part.abs().amax(1, keepdim=True).float(), tuple(pending), mesh, shape)
        scale = quantize(_to_local(amax, layout, mesh), scheme).scale
    q = quantize(part, scheme, scale=scale)
    codes = _from_local(q.data, weight.placements, mesh, weight.shape)
    return Quantized(codes, _from_local(q.scale.contiguous(), layout, mesh, shape), scheme)
