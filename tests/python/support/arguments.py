"""Ways to copy, change and take apart the arguments and the results of a call."""

import torch
from torch.utils import _pytree as pytree

from helpers import raw
from spotweld import Quantized, reference


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def written(result):
    parts = [(p.data, p.scale) if isinstance(p, Quantized) else p for p in results(result)]
    return tensors_of(parts)


def results(result):
    return result if isinstance(result, tuple) else (result,)


def blank_like(result, layout=lambda tensor: tensor):
    """Buffers for the same results, full of NaN bytes."""

    def blank(tensor, layout=layout):
        return layout(torch.full_like(raw(tensor), -1).view(tensor.dtype))

    def one(part):
        if not isinstance(part, Quantized):
            return blank(part)
        swizzled = part.scale_layout == "swizzled"
        scale = blank(part.scale, (lambda tensor: tensor) if swizzled else layout)
        return Quantized(blank(part.data), scale, part.scheme, width=part.shape[-1])

    return tuple(map(one, result)) if isinstance(result, tuple) else one(result)


def rows_of(result):
    """A result as tensors that have one row for each row of the input."""
    tensors = []
    for part in results(result):
        quantized = isinstance(part, Quantized)
        tensors += [part.data, reference.unswizzle_scales(part)] if quantized else [part]
    return [raw(tensor) for tensor in tensors]


def clone(tree):
    return pytree.tree_map_only(torch.Tensor, lambda t: raw(t).clone().view(t.dtype), tree)


def map_inputs(arguments, change, only=None):
    """Applies `change` to each tensor argument, or to the data of a quantized one."""

    def one(value):
        if isinstance(value, Quantized):
            parts = (change(value.data), value.scale, value.scheme, value.global_scale)
            return Quantized(*parts, width=value.shape[-1] if value.shape[-1] % 2 else None)
        return change(value) if isinstance(value, torch.Tensor) else value

    return {k: one(v) if only in (None, k) else v for k, v in arguments.items()}


def tensor_names(arguments):
    return [
        name for name, value in arguments.items() if isinstance(value, torch.Tensor | Quantized)
    ]


def take_rows(arguments, rows):
    """The arguments for some of the rows of an input made for a 2-D shape."""
    count = next(iter(arguments.values())).shape[0]

    def one(value):
        if isinstance(value, Quantized):
            scale = reference.unswizzle_scales(value)
            scale = raw(scale)[rows].view(scale.dtype)
            if value.scale_layout == "swizzled":
                scale = reference.swizzle_scales(scale)
            data = raw(value.data)[rows]
            return Quantized(data, scale, value.scheme, value.global_scale, width=value.shape[-1])
        if not isinstance(value, torch.Tensor):
            return value
        if value.ndim == 1 and value.is_floating_point() and "logits" not in arguments:
            return value  # A weight, however long.
        return value[rows] if len(value) == count else value

    return {name: one(value) for name, value in arguments.items()}
